"""The placement check: whether the generator builds a description, and whether the chip then computes what it says.

A *description* is the YAML file that the vendor's *generator* (ai8xize.py) turns into firmware. Its *placement* is the
processor masks and memory offsets of its layers. The generator simulates tensors and not memory, so it accepts
placements that compute garbage. This package follows the memory itself.

Start at `check`, which runs the other modules in order. They fall into four groups.

What is checked:
    masks            the chip's processors, and arithmetic on processor masks
    layout           the address of each value of a tensor
    steps            each layer as the chip runs it (`Step`), and all of them together (`Network`)
    rings            the ring buffers of streaming layers

The rules, in the order in which they are applied. Each gives its findings as a `Fault`, from `fault`:
    syntax           keys and values that the generator does not read
    structure_rules  combinations that the generator refuses, wherever they are placed
    placing_rules    masks and offsets that are wrong in themselves
    streaming        the chain of streaming layers, and the room for its rings
    data_memory      every read must find the right value; it uses `tracked_memory` and `overlap`
    weight_memory    the weights must fit, in the order in which the generator allocates them
    bias_memory      the same for biases

Remedies:
    edits            a change to a description's keys
    remedies         the search for an edit that mends a fault

What is reported besides:
    cycles           the generator's estimate of the running time
    cautions         the generator's traps, and what the check does not cover
    extents          the memory that each tensor takes, for the memory map

The planner in `exporter/description/` writes placements, and this package judges them. They share no code, so that a
mistake in one is caught by the other.
"""
