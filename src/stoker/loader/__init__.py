"""The DataLoader: it checks options and puts the parts together."""
