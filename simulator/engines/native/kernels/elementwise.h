/* Functions of one activation, and of two. */
#pragma once

#include "scaling.h"

enum { ROUNDING_TWICE = LEFT | MULTIPLY | SIGN, ROUNDING_ONCE = LEFT | MULTIPLY | FLOOR };

/* The scales are those of each operand, then the result's. PReLU has a fourth, for its positive side. */
INLINE Words combined(Words a, Words b, const Scale *scales, Words zero, int operation, int stages) {
    if (operation == SCALED_ADD || operation == SCALED_SUB) {
        a = scaled(a, scales, stages, zero), b = scaled(b, scales + 1, stages, zero);
        return scaled(operation == SCALED_ADD ? a + b : a - b, scales + 2, stages | ZERO, zero);
    }
    a += scales[0].bias, b += scales[1].bias;
    switch (operation) {
    case ADD:
        return a + b + zero;
    case SUB:
        return a - b + zero;
    case XOR:
        return (a ^ b) + zero;
    case OR:
        return (a | b) + zero;
    case MAX:
        return chosen((Signed)a > (Signed)b, a, b) + zero;
    case MIN:
        return chosen((Signed)a < (Signed)b, a, b) + zero;
    case MUL:
        return scaled(a * b, scales + 2, stages | ZERO, zero);
    default:
        return chosen((Signed)a < 0, scaled(a * b, scales + 2, stages | ZERO, zero),
                      scaled(a, scales + 3, stages | ZERO, zero));
    }
}

INLINE bool combine(const Work *work, size_t first, size_t last, int operation, int stages) {
    const Work own = *work; /* copies, which no store can change, stay in registers */
    const Step step = *work->step;
    const Bytes low = bytes_of(step.low), high = bytes_of(step.high);
    Scale scales[4];
    memcpy(scales, work->scales, (operation == PRELU ? 4 : 3) * sizeof *scales);
    for (size_t item = first; item < last; item++) {
        const uint8_t *a = own.source + own.source_items[item], *b = own.other + own.other_items[item];
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at += LANES) {
            const Words y = combined(widened(a + at), widened(b + at), scales, words_of(step.zero), operation, stages);
            store_lanes(target + at, y, low, high);
        }
    }
    return true;
}

#define AS_CASE(name)                                                                                                  \
    case name:                                                                                                         \
        return combine(work, first, last, name, ROUNDING_TWICE);

/* Each operation has a loop of its own, except under single rounding, which is rare. */
KERNEL(binary) {
    if (work->step->stages & FLOOR)
        return combine(work, first, last, (int)work->step->operation, ROUNDING_ONCE);
    switch (work->step->operation) { OPERATIONS(AS_CASE) }
    return true;
}

/* The table holds the result for each stored byte. */
KERNEL(look_up) {
    const uint8_t *table = work->table;
    for (size_t item = first, length = work->step->length; item < last; item++) {
        const uint8_t *source = work->source + work->source_items[item];
        uint8_t *target = work->target + work->target_items[item];
        for (size_t at = 0; at < length; at++)
            target[at] = table[source[at]];
    }
    return true;
}
