"""Device back ends, one module each. Only child processes import them."""
