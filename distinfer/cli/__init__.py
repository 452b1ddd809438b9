"""Parses arguments and prints. No logic."""
