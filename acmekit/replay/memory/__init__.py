"""The memory engine: a builder's tables as NumPy arrays in one process, with seeded sampling."""
