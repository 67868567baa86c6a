"""Training an integer model a little, and judging its gradients by what the simulator does."""

import numpy as np
import torch

import bittrue


def arrays(outputs):
    return [y.detach().cpu().numpy() for y in outputs]


def shake(module, share=0.3, seed=0):
    """Move every parameter at random, by this share of its largest value. Many weights then outgrow their scales."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += share * parameter.abs().max() * torch.randn(parameter.shape, generator=generator)
    return module


def train(module, inputs, steps=2, rate=1e-3):
    optimizer = torch.optim.Adam(module.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        sum((y * torch.randn_like(y)).sum() for y in module(inputs)).backward()
        optimizer.step()
    return module


def _simulated_loss(model, inputs, factors):
    """For each input, a random linear function of the outputs."""
    outputs = bittrue.Simulator(model).run(tuple(inputs))
    return sum((y * factor).reshape(len(y), -1).sum(1) for y, factor in zip(outputs, factors))


def _backward(module, inputs, random):
    outputs = module(*inputs)
    factors = [random.standard_normal(y.shape) for y in outputs]
    sum((y * torch.from_numpy(factor)).sum() for y, factor in zip(outputs, factors)).backward()
    return factors


def changes_by_inputs(module, inputs, step):
    """For each input, how a loss changes for a random step: as the gradient predicts, and in the simulator."""
    random = np.random.default_rng(0)
    moves = [random.choice([-step, step], x.shape) for x in inputs]
    leaves = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in inputs]
    factors = _backward(module, leaves, random)
    gradients = [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in leaves]
    predicted = sum((x * move).reshape(len(x), -1).sum(1) for x, move in zip(gradients, moves))
    above, below = ([x + sign * move for x, move in zip(inputs, moves)] for sign in (1, -1))
    return predicted, (_simulated_loss(module, above, factors) - _simulated_loss(module, below, factors)) / 2


def changes_by_parameter(module, name, inputs, share):
    """The same for a step of one parameter along the signs of its gradient, by this share of its largest value."""
    module.zero_grad()
    factors = _backward(module, inputs, np.random.default_rng(0))
    parameter = module.get_parameter(name)
    start = parameter.detach().clone()
    move = parameter.grad.sign() * share * start.abs().max()
    losses = []
    for value in (start + move, start - move, start):
        parameter.data.copy_(value)
        losses.append(_simulated_loss(module, inputs, factors).sum())
    return float((parameter.grad * move).sum()), (losses[0] - losses[1]) / 2


def agreement(pairs):
    """The slope of the actual changes against the predicted ones, and their correlation. Each pair counts alike."""
    scaled = [np.stack(pair) / np.abs(np.stack(pair)).max() for pair in pairs if np.any(pair)]
    predicted, actual = np.concatenate(scaled, axis=1)
    product = predicted @ actual
    return product / (predicted @ predicted), product / np.linalg.norm(predicted) / np.linalg.norm(actual)
