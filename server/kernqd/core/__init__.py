"""Pure logic for the daemon and its workers: planning, scheduling, ordering, the job machine."""
