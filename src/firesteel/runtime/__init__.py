"""Load engines and run them. Nothing here imports the compiler."""

from firesteel.runtime.engine import Engine, load

__all__ = ["Engine", "load"]
