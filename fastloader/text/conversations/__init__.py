"""Fine-tuning records: from any record shape to a conversation, then to text, then to tokens with a loss mask."""
