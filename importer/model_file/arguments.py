"""A factory's arguments, where the shapes of a checkpoint decide them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from bittrue.files.values import Shape

Arguments = dict[str, Any]
Shapes = Mapping[str, Shape]
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
TRIAL = 8  # for an argument that has no default; most widths must be multiples of 2, 4 or 8


def _parameters(*callables: Any) -> Iterator[inspect.Parameter]:
    for function in callables:
        yield from (x for x in inspect.signature(function).parameters.values() if x.kind in _NAMED)


def required(factory: Any) -> list[str]:
    return [x.name for x in _parameters(factory) if x.default is x.empty]


def whole_numbers(factory: Any, model: nn.Module, used: Arguments) -> dict[str, int]:
    """The arguments that may be sizes, with the values that they had. A factory may pass them on to the class."""
    own = () if type(model).__module__.startswith("torch.") else (type(model),)
    defaults = {x.name: x.default for x in reversed([*_parameters(factory, *own)])}
    values = {"num_classes": None, **defaults}
    values |= {name: used[name] for name in values if name in used}
    return {name: x for name, x in values.items() if type(x) is int and x > 0}


def misfits(found: Shapes, wanted: Shapes) -> list[tuple[str, int]]:
    """Each key and axis whose size is not the wanted one."""
    shared = (key for key in found if key in wanted and len(found[key]) == len(wanted[key]))
    return [(key, axis) for key in shared for axis, size in enumerate(found[key]) if size != wanted[key][axis]]


def solve(
    values: Mapping[str, int], wanted: Shapes, shapes_with: Callable[[Arguments], Shapes | None]
) -> dict[str, int]:
    """Other values for some arguments, with which fewer sizes are wrong. None are given if two arguments would do.

    Doubling an argument shows which sizes it decides, and they are taken to be linear in it.
    """
    solved: dict[str, int] = {}
    while (now := shapes_with(solved)) and (wrong := misfits(now, wanted)):
        options = []
        for name, value in ((name, value) for name, value in values.items() if name not in solved):
            doubled = shapes_with({**solved, name: 2 * value}) or {}
            moved = [x for x in misfits(now, doubled) if x in wrong]
            for key, axis in moved[:1]:
                more, rest = divmod((wanted[key][axis] - now[key][axis]) * value, doubled[key][axis] - now[key][axis])
                after = shapes_with({**solved, name: value + more}) if not rest and value + more > 0 else None
                if after and {*misfits(after, wanted)} < {*wrong}:
                    options.append((misfits(after, wanted), name, value + more))
            if options and name == "num_classes":  # the trainer sets this one, and leaves the others alone
                break
        if not options or [left for left, _, _ in options].count(min(options)[0]) > 1:
            return {}
        _, name, solved[name] = min(options)
    return solved
