"""`stoker profile`: trials of settings, and the time of each line."""
