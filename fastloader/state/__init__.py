"""Describes the data and settings that a saved state depends on, and compares two such descriptions."""
