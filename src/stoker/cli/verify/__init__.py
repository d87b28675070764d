"""`stoker verify`: runs in new processes, their comparison, and its likely cause."""
