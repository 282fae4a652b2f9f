"""One call of a custom function: autograd sees a flat list of tensors, the user sees arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..tensor import FlexTensor
from .definition import Definition
from .nests import Spec, arrange, outline_of, specs_in, substitute


class Call:
    """It lives as long as the graph, so `finish` lets go of the arguments and the result."""

    # The file and line of the call, for errors in backward.
    site: tuple[str, int] | None = None
    # Empty tensors that stand for the arguments that arrived as raw storage.
    anchors: Sequence[Tensor] = ()
    result: Any = None
    result_outline: Any = None

    def __init__(self, definition: Definition, args: Any, kwargs: dict[str, Any]) -> None:
        self.definition = definition
        self.values, self.keywords, self.passed = definition.signature.bind(args, kwargs)
        self.tensors: list[Tensor] = []
        self.outline = tuple([outline_of(value, self.tensors) for value in self.values])
        self.holds_flex = False
        for tensor in self.tensors:
            if isinstance(tensor, FlexTensor):
                self.holds_flex = True

    def name_at(self, position: int) -> tuple[str, str]:
        """The parameter that an argument belongs to, and its own label, such as "args[1]"."""
        signature = self.definition.signature
        keyword = position - (len(self.outline) - len(self.keywords))
        if keyword >= 0:
            return self.keywords[keyword], self.keywords[keyword]
        extra = position - len(signature.positional)
        if extra < 0:
            return signature.positional[position], signature.positional[position]
        rest = signature.rest or "args"
        return rest, f"{rest}[{extra}]"

    def locate(self, name: Any, source: str) -> int | slice:
        """The position of an argument; for `*args`, a slice."""
        signature = self.definition.signature
        first_keyword = len(self.outline) - len(self.keywords)
        if name in signature.positional:
            return signature.positional.index(name)
        if name in self.keywords:
            return first_keyword + self.keywords.index(name)
        if name is not None and name == signature.rest:
            return slice(len(signature.positional), first_keyword)
        valid = list(dict.fromkeys(signature.names + self.keywords))
        raise ValueError(
            f"{source} {name!r}, which is not an argument of `{self.definition.name}.forward`. "
            f"Use one of {valid}."
        )

    def spec(self, name: str) -> Any:
        """The `type`, `shape`, `dtype`, `device` and `requires_grad` of an argument as passed."""
        return self.outline[self.locate(name, "`ctx.spec` was given")]

    def tensor_names(self) -> list[str]:
        """The parameter that each tensor came in."""
        return [
            self.name_at(position)[0]
            for position, outline in enumerate(self.outline)
            for _ in specs_in(outline)
        ]

    def needs_input_grad(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        """Turn one flag per tensor into one per argument."""
        flags, start = [], 0
        for outline in self.outline:
            if outline is None:
                flags.append(False)
            else:
                stop = start + (1 if isinstance(outline, Spec) else len(specs_in(outline)))
                flags.append(True in needed[start:stop])
                start = stop
        return tuple(flags)

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments, with `tensors` in place of the ones that were passed."""
        leaves = iter(tensors)
        pairs = zip(self.values, self.outline, strict=True)
        return tuple([substitute(value, outline, leaves) for value, outline in pairs])

    def invoke(self, method: Any, first: tuple[Any, ...], values: tuple[Any, ...]) -> Any:
        if not self.keywords:
            return method(*first, *values)
        split = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[split:], strict=True))
        return method(*first, *values[:split], **keywords)

    def forward(self, ctx: Any, values: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """Run the user's `forward`, in either style, and return the tensors of its result."""
        function = self.definition.function
        if self.definition.takes_ctx:
            return self.record(self.invoke(function.forward, (ctx,), values))
        result = self.invoke(function.forward, (), values)
        function.setup_context(ctx, values, result)
        return self.record(result)

    def record(self, result: Any) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        self.result_outline = outline = outline_of(result, outputs)
        if not isinstance(outline, Spec):
            self.result = substitute(result, outline, iter([None] * len(outputs)))
        return tuple(outputs)

    def result_with(self, outputs: Sequence[Any]) -> Any:
        return substitute(self.result, self.result_outline, iter(outputs))

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        result = self.result_with(outputs)
        self.values, self.tensors, self.result = (), [], None
        return result

    def output_gradients(self, grads: Sequence[Any]) -> Sequence[Any]:
        """What `backward` takes: one gradient for each item of a tuple result, or else one."""
        if isinstance(self.result_outline, Spec):
            return grads
        nest = arrange(self.result_outline, iter(grads))
        return nest if isinstance(nest, tuple) else (nest,)
