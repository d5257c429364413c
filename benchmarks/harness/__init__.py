"""What every subject shares: daemons, kernels, timing, and the table of results."""
