"""Links: ordered, exactly-once, two-way channels between engines."""
