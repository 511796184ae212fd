"""The process that runs one client's work on a worker, and the template that it is forked from."""
