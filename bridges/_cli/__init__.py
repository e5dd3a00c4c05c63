"""The `bridges` command. Each subcommand is a thin module."""
