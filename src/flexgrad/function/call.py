"""One call of a custom function: autograd sees a flat list of tensors, the user sees arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..tensor import FlexTensor
from .definition import Definition
from .nests import Spec, arrange, count_tensors, outline_of, substitute


class Call:
    """It lives as long as the graph, so `finish` lets go of the arguments and the result."""

    holds_flex = False
    # The file and line of the call, for errors in backward.
    site: tuple[str, int] | None = None
    # Empty tensors that stand for the arguments that arrived as raw storage.
    anchors: Sequence[Tensor] = ()
    # In a compiled graph, the positions of the outputs whose gradient a plain tensor carries.
    carried: list[int]
    result: Any = None
    result_outline: Any = None

    def __init__(self, definition: Definition, args: Any, kwargs: dict[str, Any]) -> None:
        self.definition = definition
        if kwargs or definition.signature.defaults:
            self.values, self.keywords, self.passed = definition.signature.bind(args, kwargs)
        else:
            self.values, self.keywords, self.passed = args, (), len(args)
        tensors: list[Tensor] = []
        outline = []
        for value in self.values:
            outline.append(outline_of(value, tensors))
        self.tensors, self.outline = tensors, tuple(outline)
        for tensor in tensors:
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

    def name_of_tensor(self, index: int) -> str:
        """The parameter that a tensor came in."""
        position = -1
        while index >= 0:
            position += 1
            index -= count_tensors(self.outline[position])
        return self.name_at(position)[0]

    def needs_input_grad(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        """Turn one flag per tensor into one per argument."""
        flags, start = [], 0
        for outline in self.outline:
            if outline is None:
                flags.append(False)
            elif isinstance(outline, Spec):
                flags.append(needed[start])
                start += 1
            else:
                stop = start + count_tensors(outline)
                flags.append(True in needed[start:stop])
                start = stop
        return tuple(flags)

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments, with `tensors` in place of the ones that were passed."""
        leaves, values = iter(tensors), list(self.values)
        for position, outline in enumerate(self.outline):
            values[position] = substitute(values[position], outline, leaves)
        return tuple(values)

    def invoke(self, method: Any, first: tuple[Any, ...], values: tuple[Any, ...]) -> Any:
        if not self.keywords:
            return method(*first, *values)
        split = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[split:], strict=True))
        return method(*first, *values[:split], **keywords)

    def forward(self, ctx: Any, values: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """Run the user's `forward`, in either style, and return the tensors of its result."""
        function = self.definition.function
        if not self.definition.takes_ctx:
            result = self.invoke(function.forward, (), values)
            function.setup_context(ctx, values, result)
        elif self.keywords:
            result = self.invoke(function.forward, (ctx,), values)
        else:
            result = function.forward(ctx, *values)
        return self.record(result)

    def record(self, result: Any) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        self.result_outline = outline = outline_of(result, outputs)
        self.returns_one = isinstance(outline, Spec)
        if not self.returns_one:
            self.result = substitute(result, outline, iter([None] * len(outputs)))
        return tuple(outputs)

    def result_with(self, outputs: Sequence[Any]) -> Any:
        return substitute(self.result, self.result_outline, iter(outputs))

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        result = outputs[0] if self.returns_one else self.result_with(outputs)
        self.values, self.tensors, self.result = (), [], None
        return result

    def output_gradients(self, grads: Sequence[Any]) -> Sequence[Any]:
        """What `backward` takes: one gradient for each item of a tuple result, or else one."""
        nest = arrange(self.result_outline, iter(grads))
        return nest if isinstance(nest, tuple) else (nest,)
