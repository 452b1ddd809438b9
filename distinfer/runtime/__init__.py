"""Runs a plan on batches of rows, and checks it."""
