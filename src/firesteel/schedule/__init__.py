"""Graph to plan: fusion, layouts and memory. Nothing here depends on the device."""

from firesteel import symbolic
from firesteel.graph import Graph
from firesteel.graph.core import SEED
from firesteel.schedule import branches
from firesteel.schedule.fusion import Fuser
from firesteel.schedule.in_place import update_in_place
from firesteel.schedule.layout import lay_out
from firesteel.schedule.memory import plan_memory
from firesteel.schedule.plan import Plan, Publish
from firesteel.schedule.storage import row_major


def schedule(graph: Graph, lanes: int, streams: int = 1, square: int = 0) -> Plan:
    """The plan for a device whose kernels work on `lanes` neighbouring elements at a time,
    and that runs up to `streams` launches at once. If its copies transpose in registers,
    `square` is the side of what they turn."""
    fuser = Fuser(graph, lanes)
    given = symbolic.symbols(*(n for value in graph.inputs for n in value.shape))
    outputs = [
        row_major(value, is_external=True)
        if symbolic.symbols(*value.shape) <= given
        else row_major(value, block=fuser.new_blocks())
        for value in graph.outputs
    ]
    steps = lay_out(fuser.fuse(graph, outputs), fuser.storage, square)
    names = [value.name for value in graph.inputs]
    plan = Plan(names, fuser.inputs, outputs, [*steps, Publish(tuple(outputs))], fuser.blocks)
    plan.uses_seed = any(SEED in node.primitive.symbols for node in graph.walk())
    update_in_place(plan)
    plan.turns = branches.turns(plan.steps, streams) if streams > 1 else {}
    plan_memory(plan)
    return plan
