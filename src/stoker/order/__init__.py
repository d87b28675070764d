"""What to load next and what was received. No threads, no I/O."""
