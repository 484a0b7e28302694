"""Names come from files, so they may hold any character."""


def printable(text: object) -> str:
    """Text that cannot move the cursor, change colours or start a line of its own."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
