"""The device and the mode that new chip layers are built for.

The ai8x interface, which is the vendor's training library, keeps these in a global that `set_device` changes. Here, a
thread can override that global with `using`, so that bittrue can build a user's model without changing it. Each layer
copies the current setting when it is constructed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import local

from bittrue.files import ConstraintError
from bittrue.targets.max7800x import devices


@dataclass
class Setting:
    """A device and the way to compute for it. Model code sees this as `ai8x.dev`."""

    chip: devices.Device
    simulate: bool = False
    round_avg: bool = False
    enforce_limits: bool = True  # off where the limits are reported all together instead

    # The attributes that model code reads from the vendor's `ai8x.dev`.
    WEIGHT_BITS = DATA_BITS = ACTIVATION_BITS = 8
    FC_ACTIVATION_BITS = 16
    device = property(lambda self: self.chip.number)
    FULL_ACC_BITS = property(lambda self: self.chip.accumulator_bits)
    WIDE_LAYER_RESOLUTION_BITS = property(lambda self: self.chip.wide_resolution_bits)
    WEIGHT_INPUTS = property(lambda self: self.chip.weight_inputs)
    WEIGHT_DEPTH = property(lambda self: self.chip.weight_depth)
    MAX_AVG_POOL = property(lambda self: max(self.chip.pool_windows["Avg"]))

    def __post_init__(self) -> None:
        if self.round_avg and not self.chip.rounded_average:
            raise ConstraintError(f"round_avg is set, and the {self.chip.name} only truncates averages. Leave it off.")

    def __str__(self) -> str:
        return f"DevAI{self.chip.number}"


class Device(Setting):
    """A `Setting` with the constructor that the ai8x interface has."""

    def __init__(self, device: int | str, simulate: bool, round_avg: bool) -> None:
        super().__init__(devices.find_device(device), bool(simulate), bool(round_avg))


class _Numbered(Device):
    """Takes its device from the name of the subclass: `DevAI85` is the AI85."""

    def __init__(self, simulate: bool, round_avg: bool) -> None:
        super().__init__(type(self).__name__.removeprefix("Dev"), simulate, round_avg)


class DevAI84(_Numbered): ...


class DevAI85(_Numbered): ...


class DevAI87(_Numbered): ...


class _Overrides(local):
    def __init__(self) -> None:
        self.stack: list[Setting] = []


_process_wide: Setting | None = None
_overrides = _Overrides()


def set_device(device: int | str, simulate: bool, round_avg: bool, verbose: bool = True) -> None:
    """Choose the device (84, 85 or 87) and the mode of the layers that are built from now on."""
    kind = {84: DevAI84, 85: DevAI85, 87: DevAI87}[devices.find_device(device).number]
    setting = kind(simulate, round_avg)
    make_current(setting)
    if verbose and current() is setting:
        print(f"Device: {setting.chip.name}, simulate={simulate}.")


def make_current(setting: Setting | None) -> None:
    global _process_wide
    if not _overrides.stack:  # a model file that bittrue is running does not get to overrule its caller
        _process_wide = setting


def current() -> Setting | None:
    return _overrides.stack[-1] if _overrides.stack else _process_wide


def for_new_layer() -> Setting:
    """A copy of the current setting. The default is the MAX78000, in training mode."""
    now = current() or Setting(devices.MAX78000)
    return Setting(now.chip, now.simulate, now.round_avg, now.enforce_limits)


def push(setting: Setting) -> None:
    _overrides.stack.append(setting)


def pop() -> None:
    _overrides.stack.pop()


@contextmanager
def using(setting: Setting) -> Iterator[None]:
    """Make `setting` current in this thread, leaving the process-wide one alone."""
    push(setting)
    try:
        yield
    finally:
        pop()
