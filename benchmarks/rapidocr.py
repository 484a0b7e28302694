"""Read a picture with rapidocr-onnxruntime, as it is and with only its `InferenceSession` swapped.

    pip install rapidocr-onnxruntime==1.4.4
    python -m benchmarks.rapidocr PICTURE [--threads 2]

The status is 1 if the two read different text.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import firesteel as fs
from benchmarks import peers
from benchmarks.runtime import in_turns


def reader(session: Callable[..., object], threads: int):
    """The package's reader, and the seconds that it took to make."""
    from rapidocr_onnxruntime import RapidOCR
    from rapidocr_onnxruntime.utils import infer_engine

    start = time.perf_counter()
    with mock.patch.object(infer_engine, "InferenceSession", session):
        return RapidOCR(intra_op_num_threads=threads), time.perf_counter() - start


def median_ms(read: Callable[[str], object], picture: str) -> float:
    return statistics.median(peers.time_calls(lambda: read(picture), 0, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    picture, threads = str(arguments.picture), arguments.threads
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def tuned(path, sess_options, providers):
        """The package turns the arena off, and its three sessions' idle threads spin."""
        sess_options.enable_cpu_mem_arena = True
        sess_options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(path, sess_options, providers)

    sessions = {
        "Firesteel": fs.InferenceSession,
        "ONNX Runtime": onnxruntime.InferenceSession,
        "ONNX Runtime, tuned": tuned,
    }
    reader(fs.InferenceSession, threads)  # It fills the cache.
    readers, starts = zip(*(reader(x, threads) for x in sessions.values()), strict=True)
    ours, theirs, _ = ([line[1] for line in read(picture)[0] or ()] for read in readers)
    times = in_turns(*(functools.partial(median_ms, read, picture) for read in readers))
    print(", ".join(f"{key}: {value}" for key, value in peers.describe_machine().items()))
    print("\n| Session | Start, ms | A picture, ms | Over Firesteel's |\n|---|---|---|---|")
    for name, seconds, ms in zip(sessions, starts, times, strict=True):
        print(f"| {name} | {1e3 * seconds:.0f} | {ms:.0f} | {ms / times[0]:.2f}× |")
    print(f"\nThe {len(ours)} lines are the same." if ours == theirs else f"{ours}\n{theirs}")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
