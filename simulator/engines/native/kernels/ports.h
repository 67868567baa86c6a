/* Between the caller's arrays and the arena. An item is one value, and both sides are dense. */
#pragma once

#include "integers.h"

#include <float.h>
#include <math.h>

/* False unless each is a whole number that is stored within low..high. */
INLINE bool load_reals(uint8_t *restrict target, const float *restrict x, size_t count, Step step) {
    const float low = (float)(step.low - step.zero), high = (float)(step.high - step.zero);
    int is_wrong = 0;
    for (size_t at = 0; at < count; at++) {
        const float above = x[at] > low ? x[at] : low; /* NaN too ends up within what a cast is defined for */
        const int32_t whole = (int32_t)(above < high ? above : high);
        is_wrong |= (float)whole != x[at];
        target[at] = (uint8_t)(whole + (int32_t)step.zero);
    }
    return !is_wrong;
}

KERNEL(load) {
    if (work->port.type == 'f')
        return load_reals(work->target + first, (const float *)work->port.data + first, last - first, *work->step);
    move(work->target + first, (const uint8_t *)work->port.data + first, last - first, (uint8_t)work->step->zero);
    return true;
}

/* The caller's array has the target's own type, int16 or int32. */
KERNEL(load_integers) {
    const size_t size = work->port.item_size;
    memcpy(work->target + first * size, (const uint8_t *)work->port.data + first * size, (last - first) * size);
    return true;
}

INLINE int32_t nearest_away_from_zero(float x) {
    const int32_t whole = (int32_t)x;
    const float rest = x - (float)whole;
    return whole + (rest >= 0.5f) - (rest <= -0.5f);
}

INLINE bool quantize_reals(const Work *work, size_t first, size_t last, bool ties_to_even, int size) {
    const float *restrict x = work->port.data, scale = *(const float *)work->table;
    const int32_t zero = (int32_t)work->step->zero;
    const float low = (float)(work->step->low - zero), high = (float)(work->step->high - zero);
    uint8_t *restrict target = work->target;
    int is_wrong = 0;
    for (size_t at = first; at < last; at++) {
        const float steps = x[at] / scale, above = steps > low ? steps : low, within = above < high ? above : high;
        const int32_t whole =
            ties_to_even ? (int32_t)(within + ROUNDING_NUMBER - ROUNDING_NUMBER) : nearest_away_from_zero(within);
        is_wrong |= !(fabsf(x[at]) <= FLT_MAX);
        write_one(target + at * size, whole + zero, size);
    }
    return !is_wrong;
}

/* The table holds the scale. Halves go to even with FLOAT, and else away from zero. False unless each value is finite.
 */
KERNEL(quantize) {
    if (work->step->stages & FLOAT)
        return quantize_reals(work, first, last, true, 1);
    return quantize_reals(work, first, last, false, 1);
}

KERNEL(quantize_int16) { return quantize_reals(work, first, last, false, 2); }

#define STORE_AS(to, from)                                                                                             \
    for (size_t at = first; at < last; at++) {                                                                         \
        ((to *)port)[at] = (to)(((const from *)source)[at] - offset) * (to)scale;                                      \
    }
#define STORE(to)                                                                                                      \
    if (work->step->stages & FLOAT) {                                                                                  \
        STORE_AS(to, float)                                                                                            \
    } else if (work->step->source_size == 2) {                                                                         \
        STORE_AS(to, int16_t)                                                                                          \
    } else if (work->step->stages & WIDE) {                                                                            \
        STORE_AS(to, int32_t)                                                                                          \
    } else {                                                                                                           \
        STORE_AS(to, uint8_t)                                                                                          \
    }

/* The table holds the final scale, a power of two. It is 1 where the caller's array holds integers. */
KERNEL(store) {
    const void *restrict source = work->source;
    void *restrict port = work->port.data;
    const int32_t offset = (int32_t)-work->step->zero;
    const double scale = *(const double *)work->table;
    if (work->port.type == 'f') {
        STORE(float)
    } else if (work->port.type == 'd') {
        STORE(double)
    } else if (work->port.type == 'i') {
        STORE(int32_t)
    } else if (work->port.type == 'h') {
        STORE(int16_t)
    } else {
        STORE(uint8_t)
    }
    return true;
}
