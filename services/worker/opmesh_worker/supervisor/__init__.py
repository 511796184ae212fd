"""The process that keeps the port and the registration. It imports no torch."""
