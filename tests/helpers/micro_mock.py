"""A mock of tflite-micro's C++ interface, whose `Invoke` calls Python. Generated code compiles and runs against it."""

import ctypes
import subprocess

import numpy as np

from helpers import c_programs as c

_HEADER = """
#pragma once
#include <stddef.h>
#include <stdint.h>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor { struct { char *raw; } data; };
extern "C" {
extern char tensor_bytes[2][4][1 << 18];  // the inputs and the outputs
extern int (*on_allocate)(const void *model, int variables), (*on_invoke)(void);
}
namespace tflite {
struct Model;
inline const Model *GetModel(const void *bytes) { return static_cast<const Model *>(bytes); }
struct MicroAllocator { static MicroAllocator *Create(uint8_t *, size_t) { return nullptr; } };
struct MicroResourceVariables {
    int count;
    static MicroResourceVariables *Create(MicroAllocator *, int count) {
        static MicroResourceVariables only;
        only.count = count;
        return &only;
    }
};
template <unsigned Room> struct MicroMutableOpResolver {
    unsigned used = 0;
    TfLiteStatus Add() { return ++used <= Room ? kTfLiteOk : kTfLiteError; }
    METHODS
};
struct MicroInterpreter {
    const Model *model;
    int variables;
    TfLiteTensor port;
    template <class R> MicroInterpreter(const Model *m, const R &, uint8_t *, size_t) : model(m), variables(0) {}
    template <class R> MicroInterpreter(const Model *m, const R &, MicroAllocator *, MicroResourceVariables *v)
        : model(m), variables(v->count) {}
    TfLiteStatus AllocateTensors() { return on_allocate(model, variables) ? kTfLiteError : kTfLiteOk; }
    TfLiteStatus Invoke() { return on_invoke() ? kTfLiteError : kTfLiteOk; }
    TfLiteTensor *input(size_t index) { port.data.raw = tensor_bytes[0][index]; return &port; }
    TfLiteTensor *output(size_t index) { port.data.raw = tensor_bytes[1][index]; return &port; }
    size_t arena_used_bytes() const { return 0; }
};
}
"""
_SOURCE = """
#include <stdio.h>
char tensor_bytes[2][4][1 << 18];
int (*on_allocate)(const void *, int), (*on_invoke)(void);
FILE *serial_port;
int capture(int (*selftest)(void), const char *path) {
    serial_port = fopen(path, "w");
    int status = selftest();
    fclose(serial_port);
    return status;
}
"""
_PRINTING = "#include <stdio.h>\nextern FILE *serial_port;\n"

# The methods of tflite-micro's MicroMutableOpResolver (2026-08) for the operators that bittrue reads, without "Add"
RESOLVER_METHODS = """
    Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastTo CallOnce Cast
    Concatenation Conv2D CumSum DepthToSpace DepthwiseConv2D Dequantize Div DynamicUpdateSlice Elu EmbeddingLookup Equal
    Exp ExpandDims Fill FullyConnected Gather GatherNd Greater GreaterEqual HardSwish L2Normalization LeakyRelu Less
    LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg
    NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear
    ResizeNearestNeighbor ReverseV2 Rsqrt SelectV2 Shape Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt
    Square SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv UnidirectionalSequenceLSTM
    Unpack VarHandle ZerosLike
"""


class Program:
    """The files of these names in a folder, linked into one program."""

    def __init__(self, folder, names=("net",)):
        self.folder = folder
        methods = "".join(f"TfLiteStatus Add{name}() {{ return Add(); }}\n" for name in RESOLVER_METHODS.split())
        headers = {"micro/micro_interpreter.h": _HEADER.replace("METHODS", methods)}
        headers |= {"micro/micro_mutable_op_resolver.h": "", "schema/schema_generated.h": ""}
        for name, text in headers.items():
            path = folder / "tensorflow" / "lite" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        (folder / "mock.c").write_text(_SOURCE)
        (folder / "printing.h").write_text(_PRINTING)
        sources, options = ["mock.c"], ["-include", folder / "printing.h"]
        for name in names:
            flags = ["-std=c++17", "-fno-exceptions", "-fno-rtti", "-fPIC", *c.STRICT[1:], "-I", folder]
            c.run_compiler(*flags, "-c", folder / f"{name}_run.cpp", "-o", folder / f"{name}_run.o")
            sources += [f"{name}.c", f"{name}_model.c", f"{name}_selftest.c", f"{name}_run.o"]
            options.append(f"-D{name.upper()}_PRINTF(...)=fprintf(serial_port, __VA_ARGS__)")
        self.c = c.library(folder, sources, options)
        self.variables = None  # how many resource variables the interpreter was given room for

    def symbols(self, source):
        """All that one of the C files defines."""
        c.run_compiler("-c", self.folder / source, "-o", self.folder / "symbols.o")
        listed = subprocess.run(["nm", "--defined-only", self.folder / "symbols.o"], capture_output=True, check=True)
        return [line.split()[-1] for line in listed.stdout.decode().splitlines()]

    def self_test(self, start, size, input_like, name="net"):
        """Its status. `start` makes a function from a batch of inputs to the outputs, from the bytes of the model."""
        tensors = np.ctypeslib.as_array((ctypes.c_uint8 * (8 << 18)).in_dll(self.c, "tensor_bytes")).reshape(2, 4, -1)
        engines = []

        def allocate(model, variables):
            self.variables = variables
            engines.append(start(ctypes.string_at(model, size)))
            return model % 16

        def invoke():
            inputs = [data[: x.nbytes].view(x.dtype).reshape(x.shape).copy() for data, x in zip(tensors[0], input_like)]
            for data, y in zip(tensors[1], engines[-1](tuple(inputs))):
                data[: y.nbytes] = np.frombuffer(y.tobytes(), np.uint8)
            return 0

        callbacks = {
            "on_allocate": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(allocate),
            "on_invoke": ctypes.CFUNCTYPE(ctypes.c_int)(invoke),
        }
        for symbol, callback in callbacks.items():
            ctypes.c_void_p.in_dll(self.c, symbol).value = ctypes.cast(callback, ctypes.c_void_p).value
        return self.c.capture(self.c[f"{name}_selftest"], bytes(self.folder / "log.txt"))
