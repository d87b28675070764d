"""Shared blocks and the codec. Knows nothing of datasets."""
