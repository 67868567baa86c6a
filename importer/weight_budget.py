"""Each layer's weight bits within a budget of bytes, and the policy that trains on with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from bittrue.files import MAX_TEXT_BYTES, InputError, existing, listing, seals, warn
from bittrue.files.outputs import Kind

POLICY_HEADER = "# A policy for quantization-aware training, written by bittrue.\n"
START_EPOCH = 10  # as in the vendor's own policy: its train.py never starts at 0
_MOST_PLANS = 20_000
_RUINOUS = 0.1  # relative noise in the outputs from one layer, which is 10 dB


@dataclass(frozen=True)
class Width:
    """One way to store a layer's weights."""

    bits: int
    size: int  # in bytes
    loss: float  # the losses of layers are taken to add up


K = TypeVar("K")
W = TypeVar("W", bound=Width)


def weight_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def require_budget(budget: int, least: int = 1) -> None:
    """For a caller that can tell before it measures any loss."""
    if isinstance(budget, bool) or not isinstance(budget, Integral) or budget < 1:
        raise InputError(f"--max-weight-bytes is {budget!r}, and it must be a whole number above 0.")
    if budget < least:
        raise InputError(
            f"--max-weight-bytes is {budget}, and with the fewest bits the weights take {least} bytes. "
            "Allow at least that, or use fewer channels."
        )


def within_budget(choices: Mapping[K, Sequence[W]], budget: int) -> dict[K, W]:
    """The choice for each layer that gives the least total loss within the budget, and of equals the smallest.

    Layer by layer, it keeps the plans that no smaller one matches. That is exact, unless there are more than
    `_MOST_PLANS` of them: then they lie so close together that an even selection serves.
    """
    smallest = {key: min(x.size for x in widths) for key, widths in choices.items()}
    least = sum(smallest.values())
    require_budget(budget, least)
    spare_bytes = min(budget - least, 2**62)

    # A plan is a choice for each layer so far. These two arrays have an entry for each plan.
    extra_bytes = np.zeros(1, np.int64)  # beyond the smallest choices
    loss = np.zeros(1)
    history = []
    for key, widths in choices.items():
        # Continue every plan with every width of this layer.
        own_losses = np.nan_to_num([width.loss for width in widths], nan=1e300, posinf=1e300)
        extra_bytes = np.add.outer(extra_bytes, [width.size - smallest[key] for width in widths]).ravel()
        loss = np.add.outer(loss, own_losses).ravel()
        # In order of size, keep those within the budget that lose less than every smaller one.
        by_size = np.lexsort((loss, extra_bytes))
        affordable = by_size[extra_bytes[by_size] <= spare_bytes]
        best_so_far = np.minimum.accumulate(loss[affordable])
        improving = affordable[np.r_[True, best_so_far[1:] < best_so_far[:-1]]]
        evenly_spaced = np.linspace(0, len(improving) - 1, min(len(improving), _MOST_PLANS)).round().astype(int)
        kept = improving[evenly_spaced]
        extra_bytes = extra_bytes[kept]
        loss = loss[kept]
        history.append((key, kept))

    # The last plan has the least loss. Each kept index tells the earlier plan and the width that it was made of.
    plan = -1
    chosen = {}
    for key, kept in reversed(history):
        plan, index = divmod(int(kept[plan]), len(choices[key]))
        chosen[key] = choices[key][index]
    return {key: chosen[key] for key in choices}


def warn_if_ruinous(chosen: Mapping[str, Width]) -> None:
    poor = {name: width.bits for name, width in chosen.items() if width.loss > _RUINOUS}
    if not poor:
        return
    cause = f"{listing(poor, 4)}: with the bits that this budget leaves, the outputs are not within 10 dB."
    if 1 in poor.values():
        cause += " Weights of 1 bit are -1 or 0, so between ReLUs a layer gives zeros, which training does not mend."
    warn(f"{cause} Check the accuracy, and allow more bytes or use fewer channels.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items()}
    return value.item() if isinstance(value, np.generic) else value


class _Dumper(yaml.SafeDumper):
    """Quotes every name but a plain word: parsers differ on whether one such as 1e3 is a number."""

    def text(self, value: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", value, None if value[:1].isalpha() else "'")


_Dumper.add_representer(str, _Dumper.text)


def _policy_body(policy: Mapping[str, Any]) -> str:
    settings = {"start_epoch": START_EPOCH, "weight_bits": 8, **_plain(policy)}
    settings["overrides"] = settings.pop("overrides", None) or {}
    return POLICY_HEADER + yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def policy_text(policy: Mapping[str, Any]) -> str:
    """As YAML, with the two keys that the vendor's train.py requires. It fails on `overrides` without a mapping."""
    return seals.sealed(_policy_body(policy).encode(), seals.HASH_COMMENT).decode()


def _is_unedited_policy(path: Path) -> bool:
    """A policy is there to be adjusted, and its name is seldom the user's choice, so an edited one is kept."""
    content = seals.with_unix_line_endings(existing(path, "policy", MAX_TEXT_BYTES).read_bytes())
    if not content.startswith(POLICY_HEADER.encode()):
        return False
    if seals.has_seal(content):
        return seals.is_intact(content, seals.HASH_COMMENT)
    # Releases 0.1.0 wrote no seal. They wrote no other comment and no alias either.
    return b"*" not in content and content.decode() == _policy_body(yaml.safe_load(content))


POLICY_FILE = Kind("a policy that bittrue wrote and nobody has changed", _is_unedited_policy)
