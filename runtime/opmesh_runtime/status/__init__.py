"""What `opmesh status` shows, worked out from the processes' reports."""
