"""Turns fine-tuning records of any shape into conversations, then text, then tokens with a loss mask."""
