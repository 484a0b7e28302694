"""The readable form of a plan."""

from collections.abc import Iterator, Sequence

from firesteel.printing import printable
from firesteel.schedule import plan as steps
from firesteel.schedule.plan import Buffer, Plan, Step


def text(plan: Plan) -> str:
    names = {buffer: f"input{n}" for n, buffer in enumerate(plan.inputs)}
    names |= {buffer: f"output{n}" for n, buffer in enumerate(plan.outputs)}
    return "\n".join(map(printable, _lines(plan, plan.steps, names)))


def _lines(plan: Plan, body: Sequence[Step], names: dict[Buffer, str]) -> Iterator[str]:
    def name(buffer: Buffer) -> str:
        return names.setdefault(buffer, f"{'t' if buffer.data is None else 'weight'}{len(names)}")

    def indented(inner: Sequence[Step]) -> Iterator[str]:
        return (f"  {line}" for line in _lines(plan, inner, names))

    for step in body:
        match step:
            case steps.Launch(kernel, (result, *operands), layers):
                shape = f"{result.dtype.name}{list(result.shape)}"
                is_row_major = result.order == sorted(result.order)
                layout = "" if is_row_major else f", axis {result.inner} last"
                call = f"{kernel.name}({', '.join(map(name, operands))})"
                call += ", unless they are the same memory" if step.may_be_in_place else ""
                if step in plan.turns and plan.turns[step].stream:
                    call += f" on stream {plan.turns[step].stream}"
                sources = ", ".join(layer.name or layer.operator for layer in layers)
                yield f"{name(result)}: {shape}{layout} = {call}  # {sources!r}"
            case steps.Require(condition):
                yield f"require {condition}"
            case steps.ReadSize(symbol, buffer):
                yield f"{symbol} = {name(buffer)}"
            case steps.Allocate(block, size, _, offsets):
                yield f"allocate block {block}, {size} bytes, for {', '.join(map(name, offsets))}"
            case steps.Branch(condition, then, otherwise):
                yield from (f"if {condition}:", *indented(then), "else:", *indented(otherwise))
            case steps.Repeat(limit, inner, proceed, trip):
                yield from (f"for {trip} in range({limit}), while {proceed}:", *indented(inner))
            case steps.CallHost(operator, inputs, outputs):
                call = f"{operator.name}({', '.join(map(name, inputs))})"
                yield f"{', '.join(map(name, outputs))} = host {call}"
            case steps.Publish(outputs):
                yield f"return {', '.join(map(name, outputs))}"
