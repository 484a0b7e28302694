"""Write docs/operators.md from the registry: `python -m tests.conformance.operator_page`."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from firesteel.importers.onnx import registry
from tests.conformance.suite import EXCEPTIONS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

INTRODUCTION = """# ONNX operators

<!-- Written by `python -m tests.conformance.operator_page`. Edit that file, not this one. -->

Firesteel reads the standard domain from opset 7 to {newest} (onnx {version}), and most operators in
older opsets too. Each has the meaning of the model's own opset. Sizes may be free or zero, and
operands such as shapes, pads and axes may come from data. A model with unsupported operators is
refused with one `UnsupportedError` that lists them all, and so is an unknown attribute.
A [custom operator](custom-operators.md#binding-to-a-model) can take their place.

Everything compiles to native code, except for strings, and for sequences and optionals that the
build cannot resolve. Those run as host operators in Python. A list that a loop only appends tensors
of one shape to is native.

## Limits

- **Ranks.** Where a rank depends on a run-time condition (`If`, `Squeeze` without axes), the rest
  of the graph is imported once per case, up to [a limit](limits.md#models). A case that cannot be
  typed fails only the runs that reach it. An output has one rank: where cases disagree, the one
  that the model declares.
- **`Loop` and `Scan`.** A carried value may change its sizes, but not its rank. Opset 8's
  `sequence_lens` is refused.
- **`Slice`.** Where only a run can tell the length of all its lists, that length must be 1.
- **`Reshape`.** A new size that is computed from the input's own shape is taken as it is. If it is
  0 in some run, and reading that as "copy the size" would give another valid shape, the run fails.
  If only an empty input can make it negative, as with `2 * n - 1`, that input's size gets a lower
  bound of 1.
- **Convolutions and pools.** The kernel's size must be known at build time.
- **Lists of sizes or axes.** Their values may come from data, but their length must otherwise be
  known at build time.
- **Types.** There are no complex numbers.
"""

CHECKS = {
    "refused": "Refused",
    "random": "Only types and shapes compared",
    "tolerance": "Right at a wider tolerance",
    "onnxruntime": "Equal to ONNX Runtime",
}


def _names(names, indent=""):
    text = ", ".join(f"`{name}`" for name in sorted(names))
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)


def _operators():
    groups = defaultdict(lambda: defaultdict(set))
    for domain, name in registry.OPERATORS:
        groups[domain]["Supported"].add(name)
    for schema in onnx.defs.get_all_schemas():
        if (schema.domain, schema.name) not in registry.OPERATORS:
            has_body = schema.has_function or schema.has_context_dependent_function
            title = "Supported through ONNX's function body" if has_body else "Not supported"
            groups[schema.domain][title].add(schema.name)
    for domain, titles in sorted(groups.items()):
        yield f"## Domain `{domain or 'ai.onnx'}`"
        for title in sorted(titles, key=lambda title: (title.startswith("Not"), title)):
            yield f"**{title}** ({len(titles[title])}):\n{_names(titles[title])}"


def _exceptions():
    yield "## ONNX's own test cases"
    yield textwrap.fill(
        "`pytest -m heavy tests/conformance` runs every node, simple and real case in the onnx "
        "package through `fs.backend`. All pass at ONNX's tolerances, except for these "
        f"{sum(len(group['cases']) for group in EXCEPTIONS['group'])}:",
        100,
    )
    for group in EXCEPTIONS["group"]:
        item = f"- **{CHECKS[group['check']]}** ({len(group['cases'])}). {group['reason']}"
        yield textwrap.fill(item, 100, subsequent_indent="  ") + "\n" + _names(group["cases"], "  ")


def text():
    introduction = INTRODUCTION.format(
        newest=onnx.defs.onnx_opset_version(),
        version=EXCEPTIONS["onnx"],
    )
    return "\n\n".join([introduction.rstrip(), *_operators(), *_exceptions()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
