"""A client's `working_dir`, `env` and `pip`: reading them here, and sending them to workers."""
