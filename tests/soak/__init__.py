"""A soak test: many clients run checked jobs on one daemon, while things break around them."""
