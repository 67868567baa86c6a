"""The planner: from a model's graph to a placed description for the MAX78000 or MAX78002.

A *description* is the YAML file that the vendor's *generator* (ai8xize.py) turns into firmware. It lists the chip's
layers, and *places* each: it says which processors hold the layer's input and output, and at which offsets.

Start at `planner`, which runs these stages in order:

1. Which layers are there?
    host_split      what the chip computes, and what is left to the host's firmware
    fusing          the graph's nodes become the chip's layers; `fusion_limits` says what fits into one layer
    grouping        tensors that are read together get one stretch of memory; copies are added where needed
    naming          each layer gets a name that is safe in YAML and in a checkpoint
2. Where do they go?
    search          tries each way of loading the input, until one fits
    demands         the memory that each layer and tensor needs, for one way of loading the input
    annealing       chooses processors, by simulated annealing
    weight_packing, bias_packing, data_packing
                    fill the three memories for one choice, and tell by how much they overflow
3. What is written?
    weights         each layer's weights, as a quantized checkpoint has them
    writing         the YAML text

All stages use `chip` (the chip's geometry and terms), `planned_layers` (the data model) and `errors`.

The placement check in `targets/max7800x/placement/` judges every description that is planned here. The two share no
code, even for the simplest formulas, so that a mistake in one is caught by the other.
"""
