"""`stoker.Stream` and `stoker.pack`."""
