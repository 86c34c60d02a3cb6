"""Grain datasets for data without random access. Their iterators can be checkpointed and resumed exactly."""
