"""Loading, running and unloading a MAX7800x's accelerator, by the addresses of a placed description.

The weights and the layers' registers are left to `cnn.c`, which the vendor's generator writes from that description.
"""

import math

import numpy as np

from bittrue.exporter.firmware.c_text import (
    as_plain_text,
    comment,
    constant_array,
    fill,
    function,
    paragraphs,
    suffix,
)
from bittrue.exporter.firmware.program import DeviceOutput, Runtime
from bittrue.exporter.firmware.selection import Selection
from bittrue.files import UnsupportedError, sizes_text
from bittrue.targets.max7800x.firmware.answers import address, unload_order
from bittrue.targets.max7800x.placement import masks
from bittrue.targets.max7800x.placement.cautions import unloads_wrongly
from bittrue.targets.max7800x.placement.layout import WORD_BYTES
from bittrue.targets.max7800x.placement.masks import LANES
from bittrue.targets.max7800x.placement.rings import FIFOS, channels_per_fifo, fifo_mask
from bittrue.targets.max7800x.placement.steps import Network, Step

_BUS = """\
/* Every access to the accelerator is one word. Define these two to put a mock in its place. */
#ifndef $NET_READ
#define $NET_READ(address) (*(volatile uint32_t *)(uintptr_t)(address))
#define $NET_WRITE(address, word) (*(volatile uint32_t *)(uintptr_t)(address) = (word))
#endif"""

_HWC_WORD = """\
/* For each instance of data memory that the input uses, the channel in each byte of a word, or -1. */
${lanes}

/* The words of an instance go by pixel, then by pass over the processors, and then by operand. */
static uint32_t $net_input_word(const int8_t *input, int instance, int index)
{
    const int channels = ${channels}, pixels = ${pixels};
    const int processors = ${processors}, passes = ${passes}, operands = ${operands};
    int operand = index % operands;
    int pass = index / operands % passes;
    int pixel = index / operands / passes;
    uint32_t word = 0;
    for (int lane = 0; lane < 4; lane++) {
        int channel = $net_lanes[instance][lane] + pass * processors;
        if ($net_lanes[instance][lane] >= 0 && channel < channels)
            word |= (uint32_t)(uint8_t)input[(operand * channels + channel) * pixels + pixel] << 8 * lane;
    }
    return word;
}"""

_CHW_WORD = """\
/* Each channel has an instance of data memory to itself, and a word holds four of its pixels. */
static uint32_t $net_input_word(const int8_t *input, int channel, int index)
{
    const int pixels = ${pixels};
    uint32_t word = 0;
    for (int lane = 0; lane < 4 && 4 * index + lane < pixels; lane++)
        word |= (uint32_t)(uint8_t)input[channel * pixels + 4 * index + lane] << 8 * lane;
    return word;
}"""

_LOAD = """\
void $net_load(const int8_t *input)
{
    for (int instance = 0; instance < ${instances}; instance++)
        for (int index = 0; index < ${words}; index++)
            $NET_WRITE($net_input_addresses[instance] + 4u * (uint32_t)index, $net_input_word(input, instance, index));
}"""

_LOAD_FIFO = """\
void $net_load_fifo(const int8_t *input)
{
    const uint32_t status = 0x50000004u, first_fifo = 0x50000008u;
    for (int index = 0; index < ${words}; index++) {
        for (int fifo = 0; fifo < ${instances}; fifo++) {
            uint32_t word = $net_input_word(input, fifo, index);
            while ($NET_READ(status) & (1u << fifo)) {
                /* It is full. */
            }
            $NET_WRITE(first_fifo + 4u * (uint32_t)fifo, word);
        }
    }
}"""

_LOAD_FAST_FIFO = """\
void $net_load_fast_fifo(const int8_t *input)
{
    const uint32_t status = 0x400c0404u, fifo = 0x400c0410u;
    for (int index = 0; index < ${words}; index++) {
        uint32_t word = $net_input_word(input, 0, index);
        while ($NET_READ(status) & 2u) {
            /* It is full. */
        }
        $NET_WRITE(fifo, word);
    }
}"""

_PLACE = """\
/* Where an output layer leaves its result. The channels are dealt out to its processors, pass after pass. */
typedef struct {
    const uint32_t *addresses; /* for each processor, the byte at which its first value starts */
    int processors, channels, pixels;
    int pass_bytes, pixel_bytes; /* from one to the next */
} $net_place_t;

static uint32_t $net_channel_address(const $net_place_t *place, int channel)
{
    int pass = channel / place->processors;
    return place->addresses[channel % place->processors] + (uint32_t)(pass * place->pass_bytes);
}"""

_READ_BYTES = """\
/* By channel, and then by pixel. */
static void $net_read_bytes(const $net_place_t *place, int8_t *values)
{
    for (int channel = 0; channel < place->channels; channel++) {
        uint32_t address = $net_channel_address(place, channel);
        uint32_t lane = address % 4;
        for (int pixel = 0; pixel < place->pixels; pixel++) {
            uint32_t word = $NET_READ(address - lane + (uint32_t)(pixel * place->pixel_bytes));
            uint8_t byte = (uint8_t)(word >> 8 * lane);
            memcpy(values++, &byte, sizeof byte);
        }
    }
}"""

_READ_WORDS = """\
/* By group of four channels, then by pixel, and then by channel, which is the order of cnn_unload. */
static void $net_read_words(const $net_place_t *place, int32_t *values)
{
    for (int first = 0; first < place->channels; first += 4) {
        for (int pixel = 0; pixel < place->pixels; pixel++) {
            for (int channel = first; channel < first + 4 && channel < place->channels; channel++) {
                uint32_t address = $net_channel_address(place, channel) + (uint32_t)(pixel * place->pixel_bytes);
                uint32_t word = $NET_READ(address);
                memcpy(values++, &word, sizeof word);
            }
        }
    }
}"""

_RUN_FILE = """\
#include "mxc.h"

#include "cnn.h"
#include "$net.h"

int $net_init(void)
{
    int is_ready = cnn_init() == CNN_OK && cnn_load_weights() == CNN_OK && cnn_load_bias() == CNN_OK &&
                   cnn_configure() == CNN_OK;
    return is_ready ? $NET_OK : $NET_FAILED;
}

int $net_run(const int8_t *input, $net_output_t *output)
{
${start}
    while (cnn_time == 0) {
        /* The accelerator's interrupt sets it. */
    }
    $net_unload(output);
    return $NET_OK;
}
"""

_BY_MEMORY = "    $net_load(input);\n    cnn_start();"
_BY_FIFO = "    cnn_start();\n    $net_load_fifo(input);"
_BY_FAST_FIFO = "    cnn_start();\n    $net_load_fast_fifo(input);"


def device_outputs(network: Network) -> tuple[DeviceOutput, ...]:
    outputs = []
    for step in network.outputs:
        remark = f"layer {as_plain_text(step.layer.label)}: {sizes_text(step.output_shape)}"
        if step.is_wide and step.output_channels > 1 and step.output_pixels > 1:
            remark += ", by groups of four channels, then pixels, then channels"
        outputs.append(DeviceOutput("int32" if step.is_wide else "int8", math.prod(step.output_shape), remark))
    return tuple(outputs)


def layer_selections(network: Network) -> dict[str, Selection]:
    """By its label, each output layer's tensor as a selection from the device's outputs."""
    selections = {}
    for index, step in enumerate(network.outputs):
        positions = np.argsort(unload_order(step.output_shape, step.is_wide))
        shape = network.model.graph.values[step.layer.label].shape
        selections[step.layer.label] = Selection.at(positions.reshape(shape), index)
    return selections


def _input_word_function(first: Step) -> str:
    if first.reads_chw:
        return fill(_CHW_WORD, pixels=first.input_pixels)
    processors = masks.processors_in(first.input_mask)
    lanes = np.full((masks.INSTANCES, LANES), -1, np.int8)
    lanes.flat[processors] = np.arange(len(processors))
    return fill(
        _HWC_WORD,
        lanes=constant_array("$net_lanes", lanes[sorted(masks.instances_in(first.input_mask))]),
        channels=first.input_channels,
        pixels=first.input_pixels,
        processors=len(processors),
        passes=first.input_passes,
        operands=first.operands,
    )


def _can_use_fifos(first: Step) -> bool:
    fits = first.operands == 1 and first.input_channels <= FIFOS * channels_per_fifo(first)
    return fits and first.input_mask == fifo_mask(first)


def _loading(network: Network) -> tuple[list[str], list[str], dict[str, str]]:
    """The declarations, the definitions, and the statements that start an inference, by the macro that selects them.

    The last of those is the default.
    """
    first = network.steps[0]
    instances = sorted(masks.instances_in(first.input_mask))
    start = first.loaded_layout().start
    sizes = {"instances": len(instances), "words": first.loaded_stop - start}
    declarations = []
    definitions = [_input_word_function(first)]
    starts = {}
    if _can_use_fifos(first) and len(instances) == 1:
        remark = comment("For firmware that was generated with --fast-fifo. Call it after cnn_start.")
        declarations.append(f"{remark}\nvoid $net_load_fast_fifo(const int8_t *input);")
        definitions.append(fill(_LOAD_FAST_FIFO, **sizes))
        starts["$NET_FAST_FIFO"] = _BY_FAST_FIFO
    if _can_use_fifos(first):
        remark = comment("For firmware that was generated with --fifo. Call it after cnn_start.")
        declarations.append(f"{remark}\nvoid $net_load_fifo(const int8_t *input);")
        definitions.append(fill(_LOAD_FIFO, **sizes))
        starts["$NET_FIFO"] = _BY_FIFO
    if not first.layer.streaming:
        remark = comment("Writes the input to data memory. Call it before cnn_start.")
        declarations.append(f"{remark}\nvoid $net_load(const int8_t *input);")
        addresses = address(network.capacity.memory, np.array(instances), start).astype(np.uint32)
        definitions += [constant_array("$net_input_addresses", addresses), fill(_LOAD, **sizes)]
        starts["$NET_MEMORY"] = _BY_MEMORY
    return declarations[::-1], definitions, starts


def _choice_of_start(starts: dict[str, str]) -> str:
    *optional, default = starts
    lines = []
    for index, macro in enumerate(optional):
        lines += [f"#{'elif' if index else 'if'} defined({macro})", starts[macro]]
    return "\n".join([*lines, "#else", starts[default], "#endif"]) if optional else starts[default]


def _place_of(network: Network, step: Step, number: str) -> str:
    layout = step.output_layout
    instance, lane = np.divmod(masks.processors_in(layout.mask), LANES)
    lane_bytes = WORD_BYTES if step.is_wide else 1
    addresses = address(network.capacity.memory, instance, layout.start) + lane_bytes * lane
    fields = (
        f".addresses = $net_output_addresses{number}, .processors = {len(addresses)},\n"
        f"    .channels = {layout.channels}, .pixels = {layout.pixels}, "
        f".pass_bytes = {WORD_BYTES * layout.pass_stride}, .pixel_bytes = {WORD_BYTES * layout.pixel_stride}"
    )
    table = constant_array(f"$net_output_addresses{number}", addresses.astype(np.uint32))
    return f"{table}\nstatic const $net_place_t $net_place{number} = {{\n    {fields}\n}};"


def _unloading(network: Network) -> list[str]:
    outputs = network.outputs
    definitions = [_PLACE]
    if not all(step.is_wide for step in outputs):
        definitions.append(_READ_BYTES)
    if any(step.is_wide for step in outputs):
        definitions.append(_READ_WORDS)
    calls = []
    for index, step in enumerate(outputs):
        number = suffix(index, len(outputs))
        definitions.append(_place_of(network, step, number))
        calls.append(f"$net_read_{'words' if step.is_wide else 'bytes'}(&$net_place{number}, output->output{number});")
    return [*definitions, function("void $net_unload($net_output_t *output)", "\n".join(calls))]


def _require_whole_input(network: Network) -> None:
    first = network.steps[0]
    if first.operands * math.prod(first.input_shape) != math.prod(network.model.input_shapes[0]):
        raise UnsupportedError(
            f"{network.description.path}: its first layer reads only a part of the input. Remove its in_crop, and "
            "give the shape of that part as the input's."
        )


def runtime(network: Network, description: str, generator_options: list[str]) -> Runtime:
    """The placement must be right. `description` says in plain text which one it is."""
    _require_whole_input(network)
    declarations, definitions, starts = _loading(network)
    is_unloaded_rightly = not unloads_wrongly(network) and "unload" not in network.description.written
    notes = []
    origin = "what $net_unload or cnn_unload wrote"
    if not is_unloaded_rightly:
        origin = (
            "what $net_unload wrote. Do not use cnn_unload, which returns these outputs wrongly or in another layout"
        )
        notes.append(
            "Read the outputs with $net_unload or $net_run: cnn_unload returns them wrongly or in another layout."
        )

    options = f", with {' '.join(generator_options)}" if generator_options else ""
    set_up = (
        f"In $net_run.c, which needs the cnn.c that the vendor's generator writes from {description}{options}. "
        "Call cnn_enable, and then this: it loads the weights and sets the layers up."
    )
    if network.description.buffer:
        set_up += " It also clears the rolling buffer."
    run = "One inference: it loads the input, starts the accelerator, waits for it, and unloads the outputs."
    for macro in list(starts)[:-1]:
        option = macro.removeprefix("$NET_").lower().replace("_", "-")
        run += f" Define {macro} if cnn.c was generated with --{option}."
    declarations += [
        f"{comment('Reads every output layer from data memory.')}\nvoid $net_unload($net_output_t *output);",
        f"{comment(set_up)}\nint $net_init(void);",
        f"{comment(run)}\nint $net_run(const int8_t *input, $net_output_t *output);",
    ]
    return Runtime(
        declarations=paragraphs(declarations),
        definitions=paragraphs([_BUS, *definitions, *_unloading(network)]),
        files={"$net_run.c": fill(_RUN_FILE, start=_choice_of_start(starts))},
        output_origin=origin,
        notes=tuple(notes),
    )
