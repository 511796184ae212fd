"""The side of a strategy that runs on each replica's device."""
