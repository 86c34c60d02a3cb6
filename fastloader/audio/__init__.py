"""Windows of audio latents, and the pooling of latents into frames."""
