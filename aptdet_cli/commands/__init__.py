"""One thin click file per subcommand. Heavy imports wait inside the command, so help is instant."""
