"""The memory engine: a builder's tables as NumPy arrays in the training process, with seeded sampling."""
