"""Drop the copy with which a scatter starts, where nothing will read the original again.

This looks at the steps in their final order, so it holds however the readers were fused.
"""

from collections import defaultdict

from firesteel.schedule.plan import Buffer, Launch, Plan, Step, touches, volume, walk


def update_in_place(plan: Plan) -> None:
    """A temporary takes the memory of its copy. An input's copy into an output is skipped in any
    run that gives both the same memory, and is listed among the plan's updates."""
    users: dict[Buffer, list[Step]] = defaultdict(list)
    for step in walk(plan.steps):
        for buffer in dict.fromkeys(touches(step)):
            users[buffer].append(step)
    # Backwards, so that an output's memory passes up a whole chain of updates to the input.
    for step in plan.steps[::-1]:
        if not isinstance(step, Launch) or not _is_whole_copy(step):
            continue
        copy, source = step.buffers
        if users[source][-1] is not step or users[copy][0] is not step or copy.block is not None:
            continue
        if source in plan.inputs:
            if copy.is_external:
                step.may_be_in_place = True
                plan.updates.insert(0, (plan.outputs.index(copy), plan.inputs.index(source)))
            continue
        earlier = [user for user in users[source][:-1] if isinstance(user, Launch)]
        is_temporary = source.data is None and source.block is None and not source.is_external
        if is_temporary and len(earlier) == len(users[source]) - 1:
            for user in earlier:
                user.buffers = tuple(copy if b is source else b for b in user.buffers)
            users[copy][:1] = earlier
            plan.steps.remove(step)


def _is_whole_copy(launch: Launch) -> bool:
    """Whether it leaves in one buffer the very bytes of another."""
    kernel, value = launch.kernel, launch.kernel.value
    if kernel.primitive or kernel.is_ordered or value.kind != "load" or len(launch.buffers) != 2:
        return False
    copy, source = launch.buffers
    is_whole = volume(kernel.rows) * copy.dtype.itemsize == copy.bytes == source.bytes
    return is_whole and not value.operands and value.indices == kernel.place.indices
