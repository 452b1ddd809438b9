"""The job that `init` proposes for a model and a dataset."""
