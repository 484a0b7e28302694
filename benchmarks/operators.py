"""Time each family of operators alone, small and large, against ONNX Runtime.

    python -m benchmarks.operators [PATTERN ...] [--threads 2] [--free]

Each model is one node, so both runtimes also pay for their call and for any change of layout.
"""

import argparse
import fnmatch
import statistics
from typing import Any

import firesteel as fs
from benchmarks import peers
from benchmarks.operator_cases import Case, cases

_TURNS, _TURN_SECONDS = 2, 0.02


def build(each: Case, has_free_sizes: bool) -> fs.Engine:
    """Free sizes are those of the first axis of each input."""
    free = {key: (f"n{len(a)}", *a.shape[1:]) for key, a in each.inputs.items() if a.ndim}
    return fs.build(each.model, shapes=free if has_free_sizes else None)


def race(each: Case, engine: Any, threads: int) -> tuple[float, float]:
    """Firesteel's milliseconds and ONNX Runtime's, whose session ends with each of its turns so
    that its idle threads do not spin."""
    ours, samples = peers.load_firesteel(engine, each.inputs, threads), ([], [])
    for _ in range(_TURNS):
        theirs = peers.load_onnxruntime(each.model.SerializeToString(), each.inputs, threads)
        expected = theirs()
        samples[1].extend(peers.time_calls(theirs, _TURN_SECONDS, at_least=3))
        del theirs
        if not (error := peers.relative_error(ours(), expected)) < 1e-4:
            raise AssertionError(f"{each.name} differs from ONNX Runtime by {error:.1e}")
        samples[0].extend(peers.time_calls(ours, _TURN_SECONDS, at_least=3))
    return statistics.median(samples[0]), statistics.median(samples[1])


def main() -> None:
    parser = argparse.ArgumentParser(description="Time single operators against ONNX Runtime.")
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'Conv*'")
    parser.add_argument("--threads", type=int, default=2, help="for both runtimes (default: 2)")
    parser.add_argument("--free", action="store_true", help="leave each input's first size free")
    arguments = parser.parse_args()
    print(
        "| Operator | Small, ms | ONNX Runtime / Firesteel | Large, ms | ONNX Runtime / Firesteel |"
    )
    print("|---|--:|--:|--:|--:|")
    ratios = []
    for pair in cases():
        if any(fnmatch.fnmatch(pair[0].name, pattern) for pattern in arguments.patterns):
            times = [race(each, build(each, arguments.free), arguments.threads) for each in pair]
            ratios += [theirs / ours for ours, theirs in times]
            cells = (f"{ours:.3g} | {theirs / ours:.2f}" for ours, theirs in times)
            print(f"| {pair[0].name} | {' | '.join(cells)} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(
        f"\nOf {len(ratios)} ratios, the geometric mean is {mean:.2f}, the least {min(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
