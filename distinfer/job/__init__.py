"""The validated job file."""
