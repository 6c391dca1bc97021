"""The `ascend-patches` command: one file a subcommand."""
