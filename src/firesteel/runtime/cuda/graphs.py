"""CUDA graphs, built node by node. The driver runs their branches on parallel streams."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from firesteel.runtime.cuda.driver import Call, Event, Gpu, checked
from firesteel.runtime.cuda.parameters import Parameters


class Graph:
    """Launches that the driver replays as one.

    Each follows the calls that its entry in `parents` numbers, or by default the one before it. In
    such a chain the GPU notes the time before each call that `marks` numbers, and at the end if it
    has their count.
    """

    def __init__(
        self,
        gpu: Gpu,
        calls: Sequence[Call],
        marks: Sequence[int] = (),
        parents: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._gpu, self._api = gpu, (api := gpu.api)
        graph = checked(api.cuGraphCreate(0))
        gpu.frees(self, api.cuGraphDestroy, graph)
        self._calls = calls
        self._moved: dict[int, tuple[Any, Parameters]] = {}
        self._nodes: list[Any] = []
        self._events: list[Event] = []
        early = api.CUgraphEdgeData()
        early.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        early.type = api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        parents = parents or [[], *([n] for n in range(len(calls)))]
        children, marked = Counter(n for each in parents for n in each), set(marks)
        for n, call in enumerate([*calls, None]):
            if n in marked or call is not None:
                last = [self._nodes[parent] for parent in parents[n]]
            if n in marked:
                self._events.append(event := Event(gpu, is_timed=True))
                last = [
                    checked(api.cuGraphAddEventRecordNode(graph, last, len(last), event.handle))
                ]
            if call is not None:
                # A fork or a join crosses streams, so only a link within a chain starts early.
                is_link = n not in marked and [children[x] for x in parents[n]] == [1]
                is_early = is_link and call.function.variant.starts_early
                settings, _held = self._settings(call)
                after = [] if is_early else last
                node = checked(api.cuGraphAddKernelNode(graph, after, len(after), settings))
                if is_early:
                    checked(api.cuGraphAddDependencies(graph, last, [node], [early], 1))
                self._nodes.append(node)
        self._ready = checked(api.cuGraphInstantiate(graph, 0))
        gpu.frees(self, api.cuGraphExecDestroy, self._ready)

    def _settings(self, call: Call) -> tuple[Any, Parameters]:
        parameters = Parameters(call)
        settings, variant = self._api.CUDA_KERNEL_NODE_PARAMS(), call.function.variant
        settings.func, settings.sharedMemBytes = call.function.handle, variant.shared_bytes
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = call.tasks, 1, 1
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = variant.threads, 1, 1
        settings.kernelParams = parameters.address
        return settings, parameters

    def move(self, n: int, addresses: Mapping[int, int]) -> None:
        """Give one launch other addresses, by the numbers of their arguments."""
        if n not in self._moved:
            self._moved[n] = self._settings(self._calls[n])
        settings, parameters = self._moved[n]
        for argument, address in addresses.items():
            parameters.move(argument, address)
        checked(self._api.cuGraphExecKernelNodeSetParams(self._ready, self._nodes[n], settings))

    def launch(self) -> None:
        checked(self._api.cuGraphLaunch(self._ready, self._gpu.current.stream))

    def times(self) -> list[float]:
        """After a wait: the seconds from the first mark to each."""
        return [event.seconds_since(self._events[0]) for event in self._events]
