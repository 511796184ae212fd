"""A member's way through a collective: join, agree, move the data."""
