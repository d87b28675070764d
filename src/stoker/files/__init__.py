"""`stoker.Files`: the records of Parquet, JSON Lines, text and tar files, local or remote."""
