"""A loop of nothing but multiply-adds, from which a profile learns a core's limit."""

from typing import Any

from firesteel import lang
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT64
from firesteel.format import abi
from firesteel.lang import kernel, unroll

_SUMS = 12


def function(target: Target) -> lang.Function:
    """`operations limit(rounds)`: do that many rounds, and return how much work that was."""
    lanes = target.lanes(FLOAT32)

    @kernel
    def body(rounds: Any) -> Any:
        step = lang.splat(lang.cast(rounds, FLOAT32), lanes)
        sums = lang.Registers((_SUMS,), step)
        for n in unroll(_SUMS):
            sums[n] += n
        for _ in range(rounds):
            for n in unroll(_SUMS):
                sums[n] = lang.fma(sums[n], 0.5, step)
        # The result depends on every sum, so that none is optimized away.
        total = lang.across(lang.maximum, sum((sums[n] for n in unroll(_SUMS)), step))
        return rounds * (2 * _SUMS * lanes) * lang.cast(total > 0.0, INT64)

    return lang.trace(abi.PREFIX + "limit", [lang.INDEX], lang.INDEX, body)
