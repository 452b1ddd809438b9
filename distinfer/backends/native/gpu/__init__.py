"""The heavy operators on a GPU, and the replay of whole partitions as CUDA graphs."""
