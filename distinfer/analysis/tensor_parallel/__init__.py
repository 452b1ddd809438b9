"""Tensor parallelism: shares attention heads, MLP features and embedding rows among ranks."""
