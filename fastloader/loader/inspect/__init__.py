"""Answers questions about a run without building its batches: `show`, `usage` and `remaining`."""
