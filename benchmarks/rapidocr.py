"""Read a picture with rapidocr-onnxruntime, as it is and with only its `InferenceSession` swapped.

    python -m benchmarks.rapidocr PICTURE [--threads 2]

The status is 1 if the two read different text.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import firesteel as fs
from benchmarks import peers
from benchmarks.runtime import in_turns


def reader(session: type, threads: int):
    """The package's reader, and the seconds that it took to make."""
    from rapidocr_onnxruntime import RapidOCR
    from rapidocr_onnxruntime.utils import infer_engine

    start = time.perf_counter()
    with mock.patch.object(infer_engine, "InferenceSession", session):
        return RapidOCR(intra_op_num_threads=threads), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    picture, threads = str(arguments.picture), arguments.threads
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    reader(fs.InferenceSession, threads)  # It fills the cache.
    made = [reader(module.InferenceSession, threads) for module in (fs, onnxruntime)]
    ours, theirs = ([line[1] for line in read(picture)[0] or ()] for read, _ in made)
    times = in_turns(
        *(
            lambda x=x: statistics.median(peers.time_calls(lambda: x(picture), 0, 2))
            for x, _ in made
        )
    )
    print(", ".join(f"{key}: {value}" for key, value in peers.describe_machine().items()))
    print("\n| Session | Start, ms | A picture, ms |\n|---|---|---|")
    for name, (_, seconds), ms in zip(peers.RUNTIMES, made, times, strict=False):
        print(f"| {name} | {1e3 * seconds:.0f} | {ms:.0f} |")
    print(f"\nFiresteel is {times[1] / times[0]:.2f}× as fast.")
    print(f"The {len(ours)} lines are the same." if ours == theirs else f"{ours}\n{theirs}")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
