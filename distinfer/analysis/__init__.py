"""The passes that turn a program into a plan."""
