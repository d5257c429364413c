"""Run your own compute kernels on a shared GPU."""
