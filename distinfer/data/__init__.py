"""Shards, readers, feeds, fetches and the output folder."""
