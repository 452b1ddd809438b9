"""Collectives among the ranks of a replica."""
