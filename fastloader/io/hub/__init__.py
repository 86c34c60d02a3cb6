"""Reads from the Hugging Face Hub. Importing this package does not import `huggingface_hub`."""
