"""One module for each command. Each has a `main(args)` that the command table calls."""
