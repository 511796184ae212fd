"""Parameter servers: the strategy, the scheduler, and what each keeps on the tasks."""
