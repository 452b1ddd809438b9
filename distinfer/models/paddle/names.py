"""The names of the tensors that go with one that has LoD."""


def offsets_name(tensor: str) -> str:
    return f"{tensor}.lod"


def mask_name(tensor: str) -> str:
    """Of the input that tells a padded input's values from its padding."""
    return f"mask of {tensor}"
