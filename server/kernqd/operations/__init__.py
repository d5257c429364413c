"""What an admin relies on: the search for devices, the self-test, systemd's notices and metrics."""
