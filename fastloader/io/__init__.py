"""Finds and reads files on a disk, in a bucket or on the Hugging Face Hub. It knows nothing of tokens."""
