"""The error that names all of a model's unknown operators at once."""

from collections.abc import Iterable

from firesteel.errors import UnsupportedError

_NAMES_SHOWN = 3


def unknown_operators(uses: Iterable[tuple[str, str]], noun: str = "node") -> UnsupportedError:
    """`uses` has the type and the name of each node, or of each layer."""
    missing: dict[str, list[str]] = {}
    for kind, name in uses:
        missing.setdefault(kind, []).append(repr(name))
    lines = ["the model uses operators that Firesteel does not support:"]
    for kind, names in sorted(missing.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        nouns = f"{noun}s" if len(names) > 1 else noun
        lines.append(f"  {kind} in {nouns} {', '.join(names[:_NAMES_SHOWN])}{more}")
    lines.append("An `fs.Operator` of that domain and name, in `operators`, can supply one")
    return UnsupportedError("\n".join(lines))
