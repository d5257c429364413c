"""From source to a loadable image: the cache, the compiler processes and the languages."""
