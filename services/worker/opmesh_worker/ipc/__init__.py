"""What a supervisor and its children say to each other. Nothing here imports torch."""
