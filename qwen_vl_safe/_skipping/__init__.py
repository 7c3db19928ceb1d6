"""A bad record gives way to a good one, so that every rank takes the same number of steps."""
