/* A softmax in fixed point, where a number of Qn has n integer bits of its 31, and one in floating point. */
#pragma once

#include "integers.h"

INLINE int64_t product(int64_t a, int64_t b) { return (a * b + (1 << 30)) >> 31; }
INLINE int64_t saturated(int64_t x) { return x > INT32_MAX ? INT32_MAX : x < INT32_MIN ? INT32_MIN : x; }
INLINE int64_t shifted(int64_t positive, int bits) { return (positive + ((int64_t)1 << (bits - 1))) >> bits; }

/* 1 / (1 + x) in Q0, by three steps of Newton's method in Q2 from 48/17 - 32/17 * (1 + x) / 2. */
INLINE int64_t reciprocal(int64_t x) {
    const int64_t half = (x + ((int64_t)1 << 31)) >> 1;
    int64_t guess = 1515870810 + product(half, -1010580540);
    for (int round = 0; round < 3; round++)
        guess += saturated(4 * product(guess, (1 << 29) - product(half, guess)));
    return saturated(2 * guess);
}

INLINE uint8_t largest_byte(const uint8_t *x, int64_t length) {
    uint8_t top = 0;
    for (int64_t at = 0; at < length; at++)
        top = x[at] > top ? x[at] : top;
    return top;
}

/* The table holds the exponential, in Q0, of each distance from the largest value. */
KERNEL(softmax) {
    const int32_t *exponentials = work->table;
    const Step step = *work->step;
    const int size = step.target_size == 2 ? 2 : 1, bits = 8 * size;
    for (size_t item = first; item < last; item++) {
        const uint8_t *x = work->source + work->source_items[item];
        uint8_t *target = work->target + work->target_items[item];
        const uint8_t top = largest_byte(x, step.length);
        int64_t total = 0; /* in Q12 */
        for (int64_t at = 0; at < step.length; at++)
            total += shifted(exponentials[top - x[at]], 12);
        const int headroom = __builtin_clz((uint32_t)total);
        const int64_t inverse = reciprocal((total << headroom) - ((int64_t)1 << 31));
        for (int64_t at = 0; at < step.length; at++) {
            const int64_t y = shifted(product(inverse, exponentials[top - x[at]]), 43 - bits - headroom) + step.zero;
            const int64_t within = y < step.low ? step.low : y > step.high ? step.high : y;
            write_one(target + at * size, (int32_t)within, size);
        }
    }
    return true;
}

/* The table holds the exponential of each distance from the largest value, in float32. The scales hold the factor, in
 * float64. */
KERNEL(float_softmax) {
    const float *exponentials = work->table;
    const double factor = *(const double *)work->scales;
    const Step step = *work->step;
    for (size_t item = first; item < last; item++) {
        const uint8_t *x = work->source + work->source_items[item];
        uint8_t *target = work->target + work->target_items[item];
        const uint8_t top = largest_byte(x, step.length);
        float total = 0;
        for (int64_t at = 0; at < step.length; at++)
            total += exponentials[top - x[at]];
        for (int64_t at = 0; at < step.length; at++) {
            const double share = exponentials[top - x[at]] * factor / total;
            const int64_t y = (int64_t)(share + 0x1.8p52 - 0x1.8p52) + step.zero; /* which rounds half to even */
            target[at] = (uint8_t)(y < step.low ? step.low : y > step.high ? step.high : y);
        }
    }
    return true;
}
