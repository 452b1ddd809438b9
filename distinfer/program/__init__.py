"""The graph and plan types."""
