"""Walking the nests of tuples, lists and mappings that layers take and return.

torch's pytrees stop at a mapping of a class that they do not know, and that is where models share keys and values.
"""

from collections import UserDict
from collections.abc import Callable
from typing import Any

MAPPINGS = (dict, UserDict)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree`, with new containers of the same classes."""
    if isinstance(tree, MAPPINGS):
        return type(tree)({key: map_leaves(function, branch) for key, branch in tree.items()})
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, branch) for branch in tree)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, MAPPINGS):
        return leaves(list(tree.values()))
    if type(tree) in (tuple, list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]
