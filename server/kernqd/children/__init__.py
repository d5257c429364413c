"""What compilers and workers have in common: how they start, talk and end."""
