"""Matching a call's arguments to the parameters of `forward`."""

import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Signature:
    """A call's arguments stand in one order: positional ones, `*args`, keyword-only, `**kwargs`."""

    def __init__(self, owner: str, forward: Callable[..., Any], takes_ctx: bool) -> None:
        parameters = list(inspect.signature(forward).parameters.values())
        if takes_ctx and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self.owner = owner
        self.positional = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self.keyword_only = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.names = self.positional + ((self.rest,) if self.rest else ()) + self.keyword_only

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[str, ...], int]:
        """Return all values, the names of the last ones, which go by keyword, and how many
        values there are up to the last one that was passed."""
        for name in kwargs:
            if name in self.positional[: len(args)]:
                raise TypeError(f"`{self.owner}.apply` got two values for `{name}`. Pass it once.")
        self.check_names(kwargs, "`apply` got the keyword", TypeError)
        keywords = self.keyword_only + tuple(
            name for name in kwargs if name not in self.positional + self.keyword_only
        )
        values, passed = list(args), len(args)
        for name in self.positional[len(args) :] + keywords:
            if name in kwargs:
                values.append(kwargs[name])
                passed = len(values)
            elif name in self.defaults:
                values.append(self.defaults[name])
            else:
                raise TypeError(f"`{self.owner}.apply` is missing the argument `{name}`.")
        return tuple(values), keywords, passed

    def check_names(self, names: Iterable[Any], source: str, error: type[Exception]) -> None:
        for name in names:
            if name not in self.names and not (self.takes_any_keyword and isinstance(name, str)):
                raise error(
                    f"{source} {name!r}, which is not an argument of `{self.owner}.forward`. "
                    f"Use one of {list(self.names)}."
                )
