"""Compile and run one partition."""
