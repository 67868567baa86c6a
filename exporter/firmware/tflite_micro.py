"""Running a TFLite file on tflite-micro: the file as an array, and an interpreter with just its operators."""

import math

from bittrue.exporter.firmware.c_text import as_plain_text, comment, fill, indented, paragraphs, wrapped
from bittrue.exporter.firmware.program import DeviceOutput, Program, Runtime
from bittrue.files import UnsupportedError, listing, sizes_text
from bittrue.files.tflite.model import Network
from bittrue.targets.tflite_micro.arena.allowance import allowance_bytes, measured_bytes
from bittrue.targets.tflite_micro.arena.kernels import Core
from bittrue.targets.tflite_micro.target import MicroBuild

# The resolver's methods are the operators' names in camel case, except for these.
_IRREGULAR_METHODS = {
    "AVERAGE_POOL_2D": "AveragePool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D",
    "CUMSUM": "CumSum",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "MAX_POOL_2D": "MaxPool2D",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
_CONDITIONS = {
    Core.CORTEX_M55: "defined(CMSIS_NN) && defined(__ARM_FEATURE_MVE)",
    Core.CORTEX_M4: "defined(CMSIS_NN) && defined(__ARM_FEATURE_DSP)",
}

_MODEL_FILE = """\
#include "$net.h"

/* The interpreter reads weights in place, so the array must be aligned. */
#if defined(__GNUC__)
__attribute__((aligned(16)))
#else
_Alignas(16)
#endif
const unsigned char $net_model[${size}] = {
${content}
};
"""

_RUN_FILE = """\
#include <string.h>

#include <new>

#include "$net.h"
#include "${headers}/micro/micro_interpreter.h"
#include "${headers}/micro/micro_mutable_op_resolver.h"
#include "${headers}/schema/schema_generated.h"

namespace {

using $net_resolver_t = tflite::MicroMutableOpResolver<${operator_count}>;

alignas(16) uint8_t $net_arena[$NET_ARENA_BYTES];
// The two objects are built in this static storage, so that $net_init can start afresh without a heap.
alignas($net_resolver_t) uint8_t $net_resolver_storage[sizeof($net_resolver_t)];
alignas(tflite::MicroInterpreter) uint8_t $net_interpreter_storage[sizeof(tflite::MicroInterpreter)];
tflite::MicroInterpreter *$net_interpreter = nullptr;

} // namespace

int $net_init(void)
{
    $net_interpreter = nullptr;
    auto *resolver = ::new ($net_resolver_storage) $net_resolver_t();
${registrations}

    const tflite::Model *model = tflite::GetModel($net_model);
${construction}
    if (interpreter->AllocateTensors(${allocation_arguments}) != kTfLiteOk) return $NET_FAILED;
    $net_interpreter = interpreter;
    return $NET_OK;
}

${run_signature}
{
    if ($net_interpreter == nullptr) return $NET_FAILED;
${input_copies}
    if ($net_interpreter->Invoke() != kTfLiteOk) return $NET_FAILED;
${output_copies}
    return $NET_OK;
}

size_t $net_arena_used_bytes(void)
{
    return $net_interpreter == nullptr ? 0 : $net_interpreter->arena_used_bytes();
}
"""

_PLAIN_CONSTRUCTION = """\
auto *interpreter =
    ::new ($net_interpreter_storage) tflite::MicroInterpreter(model, *resolver, $net_arena, sizeof $net_arena);"""

_CONSTRUCTION_WITH_VARIABLES = """\
auto *allocator = tflite::MicroAllocator::Create($net_arena, sizeof $net_arena);
auto *variables = tflite::MicroResourceVariables::Create(allocator, ${count});
auto *interpreter =
    ::new ($net_interpreter_storage) tflite::MicroInterpreter(model, *resolver, allocator, variables);"""


def device_outputs(network: Network) -> tuple[DeviceOutput, ...]:
    outputs = []
    for tensor in network.outputs:
        remark = f"tensor {as_plain_text(tensor.name)}: {sizes_text(tensor.shape) or 'one number'}"
        dtype = "int8" if tensor.dtype == "bool" else tensor.dtype
        outputs.append(DeviceOutput(dtype, math.prod(tensor.shape), remark))
    return tuple(outputs)


def resolver_method(kind: str) -> str:
    camel_case = "".join(word.capitalize() for word in kind.split("_"))
    return f"Add{_IRREGULAR_METHODS.get(kind, camel_case)}"


def _variable_count(network: Network) -> int:
    subgraphs = (network, *network.further_subgraphs)
    handles = [operator for graph in subgraphs for operator in graph.operators if operator.kind == "VAR_HANDLE"]
    return len({(handle.options.get("container", ""), handle.options.get("sharedName")) for handle in handles})


def _arena_macro(network: Network) -> tuple[str, str]:
    """Its definition, and a note on it for the user."""
    allowance = allowance_bytes(network)
    by_core = measured_bytes(network)
    remark = "$net_arena_used_bytes tells what a build needs. To save RAM, define $NET_ARENA_BYTES a little higher."
    lines = ["#ifndef $NET_ARENA_BYTES"]
    general = f"#define $NET_ARENA_BYTES {allowance} /* a generous allowance, for any kernels and for 64-bit hosts */"
    if not by_core:
        note = f"The arena has {allowance:,} bytes, which is a generous allowance. {remark}"
        return "\n".join([comment(remark), *lines, general, "#endif"]), note
    for index, (core, condition) in enumerate(_CONDITIONS.items()):
        lines += [f"#{'elif' if index else 'if'} {condition}", f"#define $NET_ARENA_BYTES {by_core[core]}"]
    lines += ["#else", general, "#endif", "#endif"]
    note = (
        f"With CMSIS-NN, the arena has {by_core[Core.CORTEX_M4]:,} bytes on a Cortex-M4 and "
        f"{by_core[Core.CORTEX_M55]:,} on a Cortex-M55: the estimate of bittrue inspect, and a margin. In any other "
        f"build it has {allowance:,}, which is a generous allowance."
    )
    return "\n".join([comment(remark), *lines]), note


def _resolver_methods(network: Network, build: MicroBuild) -> list[str]:
    subgraphs = (network, *network.further_subgraphs)
    kinds = {operator.kind for graph in subgraphs for operator in graph.operators}
    missing = sorted(kinds & build.missing_operators)
    if missing:
        raise UnsupportedError(
            f"the file needs {listing(missing)}, which the device {build.name} lacks. Build with a newer copy of "
            "tflite-micro, and give --device tflite-micro."
        )
    own_methods = dict(build.own_methods)
    return [own_methods.get(kind, resolver_method(kind)) for kind in sorted(kinds)]


def _run_file(program: Program, network: Network, build: MicroBuild) -> str:
    methods = _resolver_methods(network, build)
    registrations = [f"if (resolver->{method}() != kTfLiteOk) return $NET_FAILED;" for method in methods]
    variables = _variable_count(network)
    construction = fill(_CONSTRUCTION_WITH_VARIABLES, count=variables) if variables else _PLAIN_CONSTRUCTION
    input_copies = [
        f"memcpy($net_interpreter->input({index})->data.raw, {name}, $NET_{name.upper()}_SIZE * sizeof *{name});"
        for index, name in enumerate(program.input_names)
    ]
    members = [f"output->{program.member(index)}" for index in range(len(program.device_outputs))]
    output_copies = [
        f"memcpy({member}, $net_interpreter->output({index})->data.raw, sizeof {member});"
        for index, member in enumerate(members)
    ]
    return fill(
        _RUN_FILE,
        headers=build.header_folder,
        operator_count=len(methods),
        registrations=indented("\n".join(registrations)),
        construction=indented(construction),
        allocation_arguments=build.allocation_arguments,
        run_signature=program.run_signature,
        input_copies=indented("\n".join(input_copies)),
        output_copies=indented("\n".join(output_copies)),
    )


def runtime(program: Program, content: bytes, network: Network, build: MicroBuild, has_state: bool) -> Runtime:
    """`network` is what was read from the file's `content`."""
    arena, arena_note = _arena_macro(network)
    set_up = "In $net_run.cpp, which needs tflite-micro. Call it once: it sets the interpreter up."
    run = "One inference."
    if has_state:
        set_up += " Call it again to go back to the initial state."
        run += " The model's state is carried on to the next."
    declarations = [
        f"{comment('The TFLite file, in $net_model.c.')}\nextern const unsigned char $net_model[{len(content)}];",
        arena,
        f"{comment(set_up)}\nint $net_init(void);",
        f"{comment(run)}\n{program.run_signature};",
        "size_t $net_arena_used_bytes(void);",
    ]
    model_bytes = indented(wrapped(f"0x{byte:02x}" for byte in content))
    files = {
        "$net_model.c": fill(_MODEL_FILE, size=len(content), content=model_bytes),
        "$net_run.cpp": _run_file(program, network, build),
    }
    origin = "a $net_output_t" if len(network.outputs) > 1 else "a $net_output_t, or the output tensor's data"
    return Runtime(paragraphs(declarations), "", files, origin, notes=(arena_note,), model_file=content)
