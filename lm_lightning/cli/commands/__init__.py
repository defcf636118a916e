"""The subcommands. `COMMANDS`, one folder up, names the function of each."""
