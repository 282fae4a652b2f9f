"""The planners of `torch.distributed.checkpoint`, which never show themselves to what they save."""

import sys
from collections.abc import Mapping
from typing import Any

Path = tuple[str | int, ...]


def _planner_locals(method: str) -> Mapping[str, Any] | None:
    """The locals of a planner's method among the callers, if that planner flattens its dict."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == method and getattr(frame.f_locals.get("self"), "mappings", None):
            return frame.f_locals
        frame = frame.f_back
    return None


def leaves_being_saved() -> tuple[dict[str, Any], Mapping[str, Path]]:
    """The flat dict that the running save will write, and the path of each of its keys."""
    names = _planner_locals("create_local_plan")
    return (names["self"].state_dict, names["self"].mappings) if names else ({}, {})


def leaf_being_loaded() -> tuple[Any, Path] | None:
    """The nested dict that the running load fills, and the path of what it now unpickles."""
    names = _planner_locals("load_bytes")
    if names is None or "read_item" not in names:
        return None
    planner = names["self"]
    return planner.original_state_dict, planner.mappings[names["read_item"].dest_index.fqn]


def element_at(state_dict: Any, path: Path) -> Any:
    from torch.distributed.checkpoint._traverse import get_element

    return get_element(state_dict, path)


def pickled_write_item(key: str) -> Any:
    from torch.distributed.checkpoint.planner_helpers import _create_write_item_for_bytesio

    return _create_write_item_for_bytesio(key, None)
