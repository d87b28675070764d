"""A package, so that one Ray serves these tests and is gone before any others run."""
