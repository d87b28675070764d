"""The `stoker` command: one module for each subcommand."""
