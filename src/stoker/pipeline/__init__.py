"""Pipelines: chains of stages over any iterable, which overlap and resume exactly."""
