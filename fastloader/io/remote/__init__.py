"""Reads token files from object stores, through obstore. Importing this package does not import obstore."""
