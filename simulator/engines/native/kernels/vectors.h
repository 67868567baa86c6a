/* Vectors of LANES sums. The file of an instruction set defines LANES, TARGET and ADDS_PAIRS, includes this, defines
 * the routines that are declared here, and includes kernels.h. */
#pragma once

#include "step.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused)) TARGET
#define KERNEL(name) static TARGET bool name(const Work *work, size_t first, size_t last)
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1") /* a short loop that is unrolled early is not vectorized */
#define VECTOR(type, bytes) type __attribute__((vector_size(bytes), aligned(1), may_alias))

/* Sums are unsigned wherever they may wrap, which C defines for no other type. */
typedef VECTOR(uint32_t, 4 * LANES) Words;
typedef VECTOR(int32_t, 4 * LANES) Signed;
typedef VECTOR(float, 4 * LANES) Reals;
typedef VECTOR(uint16_t, 4 * LANES) Halves;
typedef VECTOR(uint8_t, 4 * LANES) Bytes;

/* Adds to each lane the four products of its unsigned bytes, less the path's centre, and its signed weights. */
INLINE Words dot(Words sums, Words bytes, Words weights);
#if ADDS_PAIRS
/* The same in two steps. Each lane has two signed halves, and a half takes two of its products; then a lane takes its
 * halves. */
INLINE Words plus_pairs(Words halves, Words bytes, Words weights);
INLINE Words plus_halves(Words sums, Words halves);
#else
#define plus_pairs(halves, bytes, weights) (halves)
#define plus_halves(sums, halves) (sums)
#endif
#ifdef WIDENS
/* Adds to each lane the two products of its inputs and its weights, which all have 16 bits. */
INLINE Words dot_widened(Words sums, Words inputs, Words weights);
/* Four vectors, in which each lane holds the same byte of `a` and of `b` in 16 bits. packing.py knows their order. */
INLINE void interleave_widened(Words *pairs, Bytes a, Bytes b);
/* Like `packed`, for four vectors in that order, which it undoes. */
INLINE Bytes packed_from_interleaved(const Words *vectors);
#else
#define WIDENS 0
#define dot_widened(sums, inputs, weights) (sums)
#endif
#ifdef LOOKS_UP
/* For each byte, its entry in a table of 256. */
INLINE Bytes looked_up(const uint8_t *table, Bytes indices);
#else
#define LOOKS_UP 0
#define looked_up(table, indices) ((void)(table), (indices))
#endif
/* LANES bytes, four times over. */
INLINE Words repeated(const uint8_t *bytes);
/* Channel order from that of `repeated`, where lane i serves byte i / (LANES / 4) of its four. For each LANES bytes. */
INLINE Bytes in_channel_order(Bytes bytes);
/* LANES bytes, one in each lane. */
INLINE Words widened(const uint8_t *bytes);
/* Four vectors in a row, read as signed, and saturated to bytes. */
INLINE Bytes packed(Words a, Words b, Words c, Words d);
INLINE Bytes larger(Bytes a, Bytes b);
INLINE Bytes smaller(Bytes a, Bytes b);
/* (a * b + 2^31) >> 32, unsigned. */
INLINE Words high_half(Words a, Words b);
/* a * b + c, rounded once. Every other product is rounded by itself, for which the build sets -ffp-contract=off. */
INLINE Reals fused_multiply_add(Reals a, Reals b, Reals c);

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }
INLINE Words words_of(int64_t value) { return (Words){0} + (uint32_t)value; }
INLINE Bytes bytes_of(int64_t value) { return (Bytes){0} + (uint8_t)value; }
INLINE Words chosen(Signed mask, Words yes, Words no) { return (yes & (Words)mask) | (no & ~(Words)mask); }

INLINE Reals as_reals(Words x) { return __builtin_convertvector((Signed)x, Reals); }

/* Rounds half to even. Around 1.5 * 2^23 a float32 has steps of 1, so adding that leaves the result in the low bits,
 * with ROUNDING_BITS added. That holds for magnitudes up to 2^22. Up to 2^23 a result is still large, and has its sign.
 */
#define ROUNDING_NUMBER 0x1.8p23f
#define ROUNDING_BITS 0x4B400000
INLINE Words nearest(Reals x) { return (Words)(x + ROUNDING_NUMBER) - ROUNDING_BITS; }

INLINE Words magnitude(Words x) {
    Words sign = (Words)((Signed)x >> 31);
    return (x ^ sign) - sign;
}

INLINE Words broadcast(const uint8_t *bytes) {
    uint32_t four;
    memcpy(&four, bytes, sizeof four);
    return words_of(four);
}

INLINE Bytes narrowed(Words a, Words b, Words c, Words d, Bytes low, Bytes high) {
    return smaller(larger(packed(a, b, c, d), low), high);
}

INLINE void store_lanes(uint8_t *target, Words x, Bytes low, Bytes high) {
    Bytes bytes = narrowed(x, x, x, x, low, high);
    memcpy(target, &bytes, LANES);
}
