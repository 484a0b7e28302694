"""Operators of a user's own."""

from firesteel.custom.operator import Operator

__all__ = ["Operator"]
