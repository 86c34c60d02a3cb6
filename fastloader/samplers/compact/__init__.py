"""Compact rows: their format, and the code that writes them on the host."""
