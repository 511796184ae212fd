"""Python functions that run on devices."""
