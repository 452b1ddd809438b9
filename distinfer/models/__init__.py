"""Model files to a program."""
