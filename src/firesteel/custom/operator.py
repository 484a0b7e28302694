"""`fs.Operator`: a name, attributes, rules and bodies.

A program that only passes an operator to `load` imports this, so the graph waits for its first use.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from firesteel import arguments
from firesteel.calling import GraphOperator
from firesteel.custom import attributes as declarations
from firesteel.errors import OptionError
from firesteel.runtime import custom

Function = Callable[..., Any]


class Operator(GraphOperator[..., Any]):
    """An operator of your own. Call it on tensors of a network, or at once on arrays.

    `attributes` maps each name to its default, or to its type if it must be given. `rule` takes
    the inputs and gives `(dtype, shape)` for each result, and `workspace` gives a number of bytes.
    Every function gets, as keywords, those of the attributes that it has parameters for.

    It needs one body, and may have several, of which each target takes the best:

    - `ops(*inputs)` returns the results of other operators, and needs no rule.
    - `kernel(*inputs, *outputs)` is a `lang.kernel`, and is compiled into the engine. With
      `check_bounds`, each of its loads and stores is checked.
    - `symbol` is a C function in the shared `library`, as `Operator.HEADER` declares it.
    - `numpy(*inputs)` returns arrays.
    - `triton` is a `triton.jit` kernel, and `launch(*inputs)` gives its grid and other arguments.

    With `fixed_sizes`, a call on arrays compiles for their very sizes, and not once for all.
    """

    HEADER = Path(__file__).with_name("firesteel_operator.h")

    def __init__(
        self,
        name: str,
        *,
        domain: str = "",
        attributes: Mapping[str, Any] | None = None,
        rule: Function | None = None,
        workspace: Function | None = None,
        ops: Function | None = None,
        kernel: Function | None = None,
        library: str | os.PathLike[str] | None = None,
        symbol: str | None = None,
        numpy: Function | None = None,
        triton: Any = None,
        launch: Function | None = None,
        check_bounds: bool = False,
        fixed_sizes: bool = False,
    ) -> None:
        if not (name and isinstance(name, str) and isinstance(domain, str)):
            raise OptionError(f"an operator's name and domain are texts, not {name!r}, {domain!r}")
        super().__init__(self._add, name, fixed=["inputs"] if fixed_sizes else [])
        self.domain = "" if domain == "ai.onnx" else domain
        self.title = f"{self.domain}.{name}" if self.domain else name
        self.rule, self.workspace, self.launch = rule, workspace, launch
        self.ops, self.kernel, self.triton = ops, kernel, triton
        self.check_bounds = check_bounds
        path = None if library is None else str(Path(arguments.path("library", library)).absolute())
        self.host = custom.Bodies(self.title, numpy, path, symbol or name)
        self.is_native = bool(kernel or library or triton)
        self.is_only_ops = ops is not None and not self.is_native
        # Those of an operator that is only inlined are its body's own business, unless declared.
        is_open = attributes is None and self.is_only_ops
        self.attributes = None if is_open else declarations.declared(self.title, attributes or {})
        if fault := self._fault(symbol):
            raise OptionError(f"{self.title}: {fault}")

    def _fault(self, symbol: str | None) -> str | None:
        host = self.host
        functions = {name: getattr(self, name) for name in ("rule", "workspace", "launch", "ops")}
        for name, function in {**functions, "numpy": host.numpy}.items():
            if function is not None and not callable(function):
                return f"`{name}` must be a function, not {function!r}"
        if not (self.ops or self.kernel or host.library or host.numpy or self.triton):
            return "it needs a body: `ops`, `kernel`, `library`, `numpy` or `triton`"
        if not (self.rule or self.ops):
            return "it needs a `rule` that gives the type and shape of each result"
        if self.kernel and not getattr(self.kernel, "is_kernel", False):
            return "`kernel` must be a function with the decorator `@fs.lang.kernel`"
        if symbol is not None and not host.library:
            return "`symbol` needs the `library` that holds it"
        if host.library and not re.fullmatch(r"[A-Za-z_]\w*", str(host.symbol), re.ASCII):
            return f"`symbol` must be the name of a C function, not {host.symbol!r}"
        if (self.triton is None) != (self.launch is None):
            return "`triton` and `launch` go together"
        if self.triton and not hasattr(self.triton, "src"):
            return "`triton` must be a function whose only decorator is `@triton.jit`"
        return None

    def __repr__(self) -> str:
        return f"<Operator {self.title}>"

    @property
    def traced(self) -> tuple[Any, ...]:
        return self.rule, self.workspace, self.launch, self.ops, self.kernel, self.attributes

    def call_body(self, function: Any, tensors: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return function(*tensors, **custom.accepted(function, keywords))

    def inlined(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        from firesteel.custom import nodes

        return nodes.inlined(self, inputs, attributes)

    def _add(self, /, *inputs: Any, **attributes: Any) -> Any:
        from firesteel.custom import nodes

        return nodes.add(self, inputs, attributes)
