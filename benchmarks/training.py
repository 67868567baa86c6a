"""A step of quantization-aware training beside the reference's: python benchmarks/training.py [NETWORK ...]"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from harness import Network, cpu, interleaved, networks, reference, show

from bittrue import ai8x
from bittrue.layers.capture.tracing import tensors_in

BATCH = 32


def stepper(network: Network, library: Any) -> Callable[[], float]:
    """Forward, backward and Adam, from the same initial weights whichever the library."""
    model = network.build_with(library, simulate=False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    x = torch.tensor(network.sample).float().repeat_interleave(BATCH, 0) / 128

    def step() -> float:
        torch.manual_seed(0)  # for dropout
        optimizer.zero_grad()
        loss = torch.stack([y.square().mean() for y in tensors_in(model(x))]).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    if (vendor := reference()) is None:
        print("The reference is absent, so there is nothing to time a training step against.")
        return
    rows = []
    for network in networks(sys.argv[1:]):
        steps = {"reference": stepper(network, vendor), "bittrue": stepper(network, ai8x)}
        theirs, ours = (step() for step in steps.values())
        if abs(ours - theirs) > 0.05 * theirs:  # they differ where the reference has its faults
            raise SystemExit(f"{network.name}: the losses are {ours} and {theirs}, so these are not the same step.")
        seconds = interleaved(steps)
        rows.append([network.name, *(1000 * x for x in seconds.values()), seconds["reference"] / seconds["bittrue"]])
    title = f"A QAT step at batch {BATCH}: milliseconds. {cpu()}, {torch.get_num_threads()} threads"
    show(title, ["", "reference", "bittrue", "reference / bittrue"], rows)


if __name__ == "__main__":
    main()
