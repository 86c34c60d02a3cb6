"""Fetches tokens from object stores before the workers need them."""
