"""Reads from buckets and web servers, through obstore. Importing this package does not import obstore."""
