"""Counters, resource samples and traces."""
