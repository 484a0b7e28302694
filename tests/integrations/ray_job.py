"""Runs on real Ray, and writes what happened to a folder. Only `test_ray.py` may start it.

Ray contacts cloud metadata addresses even with its usage statistics off. So it runs in a network
namespace that has nothing but loopback, and this script refuses to start it anywhere else.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
ROWS, FATAL_ROW = 400, 210


def bring_up_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this is not a network namespace with nothing but loopback")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))


def main(folder):
    import numpy as np
    import ray

    from firesteel.integrations.ray import EngineStage, map_engine

    def hook(x):
        """Kills its worker the first time that it meets one row, inside the engine's run."""
        with (folder / "runs").open("a") as log:
            print(os.getpid(), int(x[0]), file=log)
        if FATAL_ROW in x and not (folder / "killed").exists():
            (folder / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return [x]

    class Telling(EngineStage):
        def __call__(self, batch):
            facts = {"threads": self.engine.threads, "load": f"{os.getpid()}:{id(self.engine)}"}
            count = len(batch["id"])
            return super().__call__(batch) | {k: np.full(count, v) for k, v in facts.items()}

    ray.init(
        address="local",
        include_dashboard=False,
        resources={"TPU": 0},
        num_cpus=4,
        object_store_memory=100 << 20,
    )
    pool = ray.data.ActorPoolStrategy
    survived = map_engine(
        ray.data.from_items([{"id": n} for n in range(ROWS)], override_num_blocks=10),
        folder / "calling.engine",
        inputs={"x": "id"},
        keep=["id"],
        operators={"hook": hook},
        batch_size=20,
        compute=pool(size=2),
    ).take_all()
    lists = ray.data.from_items([{"id": n, "ids": [n % 10] * (1 + n % 3)} for n in range(24)])
    told = lists.map_batches(
        Telling,
        fn_constructor_args=[folder / "gather.engine"],
        batch_size=6,
        num_cpus=3,
        compute=pool(size=1),
    ).take_all()
    ray.shutdown()
    report = {"survived": survived, "told": told}
    (folder / "report.json").write_text(json.dumps(report, default=lambda x: x.tolist()))


if __name__ == "__main__":
    bring_up_loopback()
    if sys.argv[1:]:
        main(Path(sys.argv[1]))
