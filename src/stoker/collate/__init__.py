"""Turning samples into a batch, with the results of torch's default collate."""
