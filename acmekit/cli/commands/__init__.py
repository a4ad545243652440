"""The subcommands. Each is a module with `main(arguments) -> exit status`, which is imported only when it is run."""
