"""Passes that merge operators by their structure. Each returns how often it fired."""
