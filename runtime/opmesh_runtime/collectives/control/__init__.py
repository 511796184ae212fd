"""A member's path through a collective. Start at `service.py`, and then read `member.py`."""
