"""Runs a function's body on a device."""
