"""The decisions behind collectives, as state machines with no I/O, no clock and no torch."""
