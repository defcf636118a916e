"""One thin module for each subcommand other than fit, validate and test."""
