"""The driver, the launchers and the workers."""
