"""The command line: one file for each command and for each output format."""
