/* What a program consists of. program.py writes it, and nothing here checks it again.
 *
 * An int8 is one unsigned byte: its value plus an offset that only the planner knows. Tensors lie in an arena.
 * A step visits items, which are mostly pixels, and a table tells where each lies in each operand. A tensor may be
 * read up to SLACK bytes past its end: what is found there meets a weight of zero, or lands in an unused channel. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SLACK 64

/* The module tells Python these names, in this order. */
/* clang-format off */
#define KERNELS(X) \
    X(convolve) X(depthwise) X(maximum) X(average) X(binary) X(look_up) X(softmax) \
    X(copy) X(transpose) X(fill) X(constant) X(load) X(quantize) X(store) \
    X(look_up_pairs) X(sum_of_products) X(float_average) X(float_softmax) X(dequantize) X(widen) X(convolve_widened) \
    X(rescale) X(combine_integers) X(reduce_integers) X(divide_integers) X(look_up_integers) X(load_integers) \
    X(quantize_int16) X(convolve_int16) X(depthwise_int16) X(weigh_integers) X(depthwise_in_pairs) X(linear_sum)

#define OPERATIONS(X) \
    X(ADD) X(SUB) X(XOR) X(OR) X(MAX) X(MIN) X(SCALED_ADD) X(SCALED_SUB) X(MUL) X(PRELU) X(FLOAT_SUM) X(FLOAT_MUL)

#define STAGES(X) \
    X(LEFT, 1) X(MULTIPLY, 2) X(SIGN, 4) X(ABS, 8) X(ZERO, 16) X(WIDE, 32) X(FLOOR, 64) X(FLOAT, 128) X(OFFSET, 256)

#define FIELDS(X) \
    X(kernel) \
    X(items)          /* for one input */ \
    X(cycles)         /* that those take, roughly */ \
    X(length)         /* of an item, in bytes */ \
    X(source) X(other) X(target)                   /* places in the arena */ \
    X(source_items) X(other_items) X(target_items) /* places in the constants, as are the next three */ \
    X(taps)           /* the offsets of a window */ \
    X(table)          /* what the kernel's own comment says */ \
    X(scales) \
    X(count)          /* of the taps, or of the table's entries */ \
    X(stages) X(operation) \
    X(zero)           /* is added to a result */ \
    X(low) X(high)    /* where a stored result is clamped */ \
    X(source_stride) X(target_stride) \
    X(port)           /* which of the caller's arrays */ \
    X(other_stride) \
    X(source_size) X(other_size) X(target_size)    /* of a value in bytes, for the kernels that take several */ \
    X(run_length)     /* in taps, for sums of 64 bits */
/* clang-format on */

#define AS_FIELD(name) int64_t name;
#define AS_OPERATION(name) name,
#define AS_STAGE(name, bit) name = bit,

typedef struct {
    FIELDS(AS_FIELD)
} Step;

enum { OPERATIONS(AS_OPERATION) };
enum { STAGES(AS_STAGE) };

/* One of the caller's arrays. */
typedef struct {
    void *data;
    char type; /* as in Python's buffers: b, B, h, i, f or d */
    size_t item_size;
} Port;

/* A step, with its places turned into addresses. */
typedef struct {
    const Step *step;
    const uint8_t *constants, *source, *other;
    uint8_t *target;
    const uint32_t *source_items, *other_items, *target_items, *taps;
    const void *table, *scales;
    Port port;
} Work;

/* Computes the items from first up to last. False means that an input holds a value that it must not. */
typedef bool Kernel(const Work *work, size_t first, size_t last);

/* The kernels for one instruction set, and what the packing of weights must know of them. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    int lanes;       /* sums in a vector */
    int vectors;     /* in the widest tile */
    int centre;      /* is taken from each stored byte ahead of a product */
    bool adds_pairs; /* of products in 16 bits, so that the weights must prove that safe */
    Kernel *const *kernels;
} Path;

#if defined(__x86_64__)
extern const Path avx512_vnni_path, avx_vnni_path, avx2_path;
#define HAS_AVX_VNNI (__GNUC__ >= 11 || __clang_major__ >= 14)
#elif defined(__aarch64__)
extern const Path neon_dot_path, neon_path;
#endif
extern const Path portable_path;
