"""The device stage: pin, copy and transform batches on a side stream, ahead of the trainer."""
