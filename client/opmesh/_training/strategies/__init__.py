"""The public strategies, and the handles that they return."""
