"""Growing and pruning whole models: trace which dims are tied, and edit them together."""

from .api import Graph, trace
from .attributes import size_attribute
from .group import Group, Report
from .rules import rule

__all__ = ["Graph", "Group", "Report", "rule", "size_attribute", "trace"]
