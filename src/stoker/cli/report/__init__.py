"""`stoker report`: from logs to digests, to a summary, to a page."""
