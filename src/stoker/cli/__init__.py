"""The `stoker` command: a package for each subcommand, and what they share."""
