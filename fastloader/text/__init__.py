"""Reads records from raw files and tokenizes them, for both `prepare` and the streaming datasets."""
