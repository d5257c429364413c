"""What an admin relies on: systemd's notices, the self-test, upkeep, metrics and the doctor."""
