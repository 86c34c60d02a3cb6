"""Grain datasets for data that cannot be indexed, each with an exact state."""
