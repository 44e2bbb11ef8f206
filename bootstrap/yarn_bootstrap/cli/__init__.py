"""The `yarn-bootstrap` command, one module to a subcommand."""
