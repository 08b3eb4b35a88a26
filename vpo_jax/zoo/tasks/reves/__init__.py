"""Search problems, whose answers can be checked from the problem alone."""
