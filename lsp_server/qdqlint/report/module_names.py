"""The dotted names that torch gives a model's modules and tensors. The root's is empty."""


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def is_inside(name: str, parent: str) -> bool:
    """A module counts as inside itself."""
    return not parent or name == parent or name.startswith(f"{parent}.")
