"""Names for the nodes and tensors of a translated model."""


def unique(name: str, taken: set[str]) -> str:
    """`name` or a variant of it, which is added to `taken`."""
    found, count = name, 1
    while found in taken:
        count += 1
        found = f"{name}#{count}"
    taken.add(found)
    return found
