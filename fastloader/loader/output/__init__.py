"""Hands host batches to the user as JAX arrays, NumPy arrays or PyTorch tensors."""
