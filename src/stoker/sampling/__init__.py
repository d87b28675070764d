"""Which indices to load, in which order, on which rank."""
