"""The time to round 10^7 values, as a multiple of a plain PyTorch expression in the same run.

Exits with status 1 if a format misses its target.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from bittrue.precision import block_quantize, fixed_point_quantize, float_quantize

VALUES = 10**7
ROUNDINGS = ("nearest", "stochastic")

# Each format, and QPyTorch 0.3.0's multiples for the two roundings on two cores. The target is half of them.
CASES = {
    "FixedPoint(8, 4)": (partial(fixed_point_quantize, wl=8, fl=4), (11, 14)),
    "FloatingPoint(5, 2)": (partial(float_quantize, exp=5, man=2), (5, 20)),
    "BlockFloatingPoint(8)": (partial(block_quantize, wl=8), (6, 18)),
    "BlockFloatingPoint(8, dim=0)": (partial(block_quantize, wl=8, dim=0), (6, 18)),
}


def best_times(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The calls take turns, so that a busy moment of the machine does not fall on one of them alone."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="how often each is timed; the best time counts")
    rounds = max(1, parser.parse_args(arguments).rounds)

    torch.manual_seed(0)
    x = torch.randn(1000, VALUES // 1000)
    calls: dict[str, Callable[[], object]] = {"plain": lambda: (x * 16).round().clamp(-128, 127) / 16}
    targets = {}
    for label, (function, multiples) in CASES.items():
        for rounding, multiple in zip(ROUNDINGS, multiples):
            calls[f"{label} {rounding}"] = partial(function, x, rounding=rounding)
            targets[f"{label} {rounding}"] = multiple / 2
    best = best_times(calls, rounds)

    print(f"{VALUES:,} float32 values, torch {torch.__version__}, threads: {torch.get_num_threads()}, best of {rounds}")
    print(f"{'':42}{'ms':>8}{'multiple':>10}{'target':>8}")
    print(f"{'(x * s).round().clamp(a, b) / s':42}{best['plain'] * 1000:8.1f}{1:10.2f}")
    missed = False
    for name, target in targets.items():
        ratio = best[name] / best["plain"]
        missed |= ratio > target
        print(f"{name:42}{best[name] * 1000:8.1f}{ratio:10.2f}{target:8.1f}  {'missed' if ratio > target else 'met'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
