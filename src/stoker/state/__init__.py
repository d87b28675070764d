"""What a checkpoint holds, its stored form, and how a user's iterable is restored or replayed."""
