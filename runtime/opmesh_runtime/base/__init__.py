"""Names, errors, waits and threads. Every other folder builds on these."""
