"""Send queued launches to the GPU. A queue that has been seen before is replayed as a graph.

The plan is given a token in place of the address of each input and output. So a queue is the same
wherever the caller's tensors are, and only the launches that touch one that moved are changed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from firesteel.format import cuda
from firesteel.format.cuda import COUNTERS, MOST_GRAPHS, SIGHTINGS_TO_REPLACE, Entry, Order
from firesteel.runtime.cuda.driver import Call, Function, Gpu, Memory
from firesteel.runtime.cuda.graphs import Graph
from firesteel.runtime.cuda.parameters import Parameters

_MOST_SEEN = 1024
_HEAD = int(Entry.ARGUMENTS)  # To look up an enum's member is slow.


def token(tensor: int) -> int:
    return -1 - tensor


class Kernels:
    """A program's kernels on one GPU. Each variant is loaded when it is first launched."""

    def __init__(self, gpu: Gpu, kernels: Sequence[cuda.Kernel], built_for: int) -> None:
        self.gpu, self.kernels, self.built_for = gpu, kernels, built_for
        self.handles = cuda.handles(kernels)
        self._loaded: dict[tuple[int, int], Function] = {}

    def function(self, kernel: int, variant: int) -> Function:
        if (key := (kernel, variant)) not in self._loaded:
            loaded = self.gpu.load(self.kernels[kernel].variants[variant], self.built_for)
            self._loaded.setdefault(key, loaded)
        return self._loaded[key]


class _Launch(NamedTuple):
    site: int
    function: Function
    tasks: int
    scratch_bytes: int
    arguments: Sequence[int]
    tokens: Sequence[int]  # The numbers of the arguments that are tokens.


@dataclass
class _Replay:
    graph: Graph
    # For each launch that has tokens: its number, and the tensor that each such argument is.
    external: Sequence[tuple[int, Mapping[int, int]]]
    addresses: Sequence[int]


class Launcher:
    def __init__(self, kernels: Kernels, order: Order) -> None:
        self.kernels, self.gpu, self.turns = kernels, kernels.gpu, order.turns
        self._is_direct = order.is_direct
        self.addresses: Sequence[int] = ()  # What the tokens stand for in this run.
        self.replays: OrderedDict[bytes, _Replay] = OrderedDict()
        self._sightings: dict[int, int] = {}  # By their hashes, of queues that have no graph.
        self._parameters: dict[Function, Parameters] = {}
        self._scratch = [Memory(0, 0)] * cuda.MAX_STREAMS

    def resolve(self, address: int) -> int:
        return self.addresses[token(address)] if address < 0 else address

    def send(self, queue: bytes) -> None:
        if (replay := self.replays.get(queue)) is None:
            launches = self._read(queue)
            # A lone launch between two waits would only crowd the graphs out of their cache.
            if (len(launches) == 1 and not self._is_direct) or not self._is_due(queue):
                for launch in launches:
                    self._launch(self._call(launch))
                return
            calls = list(map(self._call, launches))
            graph = Graph(self.gpu, calls, parents=self._parents(launches))
            external = [
                (n, {k: token(launch.arguments[k]) for k in launch.tokens})
                for n, launch in enumerate(launches)
                if launch.tokens
            ]
            replay = self.replays[queue] = _Replay(graph, external, self.addresses)
            if len(self.replays) > MOST_GRAPHS:
                self.replays.popitem(last=False)
        elif replay.addresses != self.addresses:
            self._update(replay)
        self.replays.move_to_end(queue)
        replay.graph.launch()

    def _is_due(self, queue: bytes) -> bool:
        """Whether it has come often enough for a graph. Then its count starts again."""
        count = self._sightings.pop(hash(queue), 0) + 1
        if count >= (2 if len(self.replays) < MOST_GRAPHS else SIGHTINGS_TO_REPLACE):
            return True
        if len(self._sightings) == _MOST_SEEN:
            self._sightings.clear()
        self._sightings[hash(queue)] = count
        return False

    def _launch(self, call: Call) -> None:
        if parameters := self._parameters.get(call.function):
            parameters.fill(call.arguments)
        else:
            parameters = self._parameters[call.function] = Parameters(call)
        self.gpu.launch(call, parameters.address)

    def _update(self, replay: _Replay) -> None:
        new, old = self.addresses, replay.addresses
        replay.addresses = [-1] * len(new)  # If this is stopped, the next run changes them all.
        for n, tensors in replay.external:
            if moved := {k: new[x] for k, x in tensors.items() if new[x] != old[x]}:
                replay.graph.move(n, moved)
        replay.addresses = new

    def time(self, queue: bytes) -> list[tuple[int, float, float]]:
        """Run launches one by one. Returns each one's site, and its start and end in seconds."""
        launches = self._read(queue)
        graph = Graph(self.gpu, [self._call(x) for x in launches], range(len(launches) + 1))
        graph.launch()
        self.gpu.wait()
        times = graph.times()
        return [(launch.site, times[n], times[n + 1]) for n, launch in enumerate(launches)]

    def _read(self, queue: bytes) -> list[_Launch]:
        """The launches, with scratch memory ready for them."""
        launches = list(self._entries(memoryview(queue).cast("q").tolist()))
        needs: dict[int, int] = {}
        for launch in launches:
            stream, _ = self.turns[launch.site]
            needs[stream] = max(needs.get(stream, 0), launch.scratch_bytes)
        for stream, most in needs.items():
            if most and 4 * COUNTERS + most > self._scratch[stream].size:
                self.gpu.wait()
                self.replays.clear()
                scratch = self.gpu.allocate(4 * COUNTERS + 2 * most)
                self.gpu.clear(scratch.address, 4 * COUNTERS)
                self._scratch[stream] = scratch
        return launches

    def _parents(self, launches: Sequence[_Launch]) -> list[list[int]]:
        """Those that each must follow. The build knows that only for sites that come in a row, so
        after a jump, such as over an empty launch, all that follow wait for all before."""
        found: list[list[int]] = []
        leaves: set[int] = set()
        start, before = 0, list[int]()
        for n, launch in enumerate(launches):
            _, follows = self.turns[launch.site]
            if follows is None or launch.site != launches[n - 1].site + 1:
                start, before = n, sorted(leaves)
            found.append([n - back for back in follows or () if n - back >= start] or before)
            leaves = leaves.difference(found[-1]) | {n}
        return found

    def _entries(self, words: Sequence[int]) -> Iterator[_Launch]:
        at = 0
        while at < len(words):
            site, handle, tasks, scratch_bytes = words[at : at + _HEAD]
            number, count = divmod(handle, 1 << 32)
            at += _HEAD + count
            arguments = words[at - count : at]
            buffers = range(1, 1 + self.kernels.kernels[number].buffers)
            function = self.kernels.function(number, arguments[0])
            tokens = [n for n in buffers if arguments[n] < 0]
            yield _Launch(site, function, tasks, scratch_bytes, arguments, tokens)

    def _call(self, launch: _Launch) -> Call:
        arguments = [*launch.arguments, self._scratch[self.turns[launch.site][0]].address]
        for n in launch.tokens:
            arguments[n] = self.resolve(arguments[n])
        return Call(launch.function, launch.tasks, arguments)
