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
    case FLOAT_MUL:
        return scaled(a * b, scales + 2, FLOAT | OFFSET, zero);
    case FLOAT_SUM: {
        const Reals second = fused_multiply_add(as_reals(b), scales[1].factor, scales[2].offset);
        return nearest(fused_multiply_add(as_reals(a), scales[0].factor, second)) + zero;
    }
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

/* A slope for each operand, and an intercept. */
typedef struct {
    uint32_t first, second, intercept;
} Linear;

/* linear_sums.py finds these numbers. They have too many bits for one word, so the low 16 are summed apart. */
typedef struct {
    Linear high, low;
    int32_t shift;
} LinearSum;

INLINE Words linear(Linear form, Words a, Words b) { return a * form.first + b * form.second + form.intercept; }

/* The table holds a LinearSum. An item has room for a multiple of 16 results. */
KERNEL(linear_sum) {
    enum { AT_ONCE = 16, VECTORS = AT_ONCE / LANES };
    const Work own = *work;
    const Step step = *work->step;
    const LinearSum sum = *(const LinearSum *)work->table;
    const Bytes low = bytes_of(step.low), high = bytes_of(step.high);
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item], *other = own.other + own.other_items[item];
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at += AT_ONCE) {
            Words y[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const Words a = widened(source + at + v * LANES), b = widened(other + at + v * LANES);
                const Words total = linear(sum.high, a, b) + (linear(sum.low, a, b) >> 16);
                y[v] = (Words)((Signed)total >> sum.shift);
            }
            const Bytes bytes = narrowed(y[0], y[1 % VECTORS], y[2 % VECTORS], y[3 % VECTORS], low, high);
            memcpy(target + at, &bytes, AT_ONCE);
        }
    }
    return true;
}

/* A whole vector is read, of which `width` bytes count. The last piece steps back, and looks some bytes up again. */
INLINE void look_up_run(uint8_t *target, const uint8_t *source, const uint8_t *table, size_t length, size_t width) {
    for (size_t done = 0; done < length; done += width) {
        const size_t at = least(done, length - width);
        const Bytes found = looked_up(table, *(const Bytes *)(source + at));
        memcpy(target + at, &found, width);
    }
}

/* The table holds the result for each stored byte. */
KERNEL(look_up) {
    const Work own = *work;
    const uint8_t *table = work->table;
    for (size_t item = first, length = work->step->length; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item];
        uint8_t *target = own.target + own.target_items[item];
        if (LOOKS_UP && length >= sizeof(Bytes)) {
            look_up_run(target, source, table, length, sizeof(Bytes));
        } else if (LOOKS_UP && length >= sizeof(Bytes) / 2) {
            look_up_run(target, source, table, length, sizeof(Bytes) / 2);
        } else {
            for (size_t at = 0; at < length; at++)
                target[at] = table[source[at]];
        }
    }
    return true;
}

/* From bytes, or with WIDE from int32, to float32. The table holds a scale for each value of an item. */
KERNEL(dequantize) {
    const Step step = *work->step;
    const float *scales = work->table;
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = work->source + work->source_items[item];
        float *target = (float *)(work->target + work->target_items[item]);
        for (int64_t at = 0; at < step.length; at++) {
            const int32_t x = step.stages & WIDE ? ((const int32_t *)source)[at] : source[at];
            target[at] = (float)(x + (int32_t)step.zero) * scales[at];
        }
    }
    return true;
}

/* The table holds a row for each stored byte of the first operand, with the result for each of the second. */
KERNEL(look_up_pairs) {
    const uint8_t *table = work->table;
    for (size_t item = first, length = work->step->length; item < last; item++) {
        const uint8_t *a = work->source + work->source_items[item], *b = work->other + work->other_items[item];
        uint8_t *target = work->target + work->target_items[item];
        for (size_t at = 0; at < length; at++)
            target[at] = table[256 * a[at] + b[at]];
    }
    return true;
}

/* Of the first operand's bytes with `vectors` of the second's. The latter's zero point is taken off last. */
INLINE void sum_columns(const Work *work, size_t item, int64_t column, int vectors) {
    const Step *step = work->step;
    const Scale *scales = work->scales;
    const uint8_t *a = work->source + work->source_items[item], *b = work->other + work->other_items[item] + column;
    Words sums[4] = {0}, total = {0};
    for (const uint32_t *tap = work->taps, *end = tap + 2 * step->count; tap < end; tap += 2) {
        const Words factor = words_of(a[tap[0]]) + scales[0].bias;
        total += factor;
        UNROLLED for (int v = 0; v < vectors; v++) { sums[v] += factor * widened(b + tap[1] + v * LANES); }
    }
    const Words start = initial(scales + 2, (int)step->stages) + total * scales[1].bias;
    uint8_t *target = work->target + work->target_items[item] + column;
    UNROLLED for (int v = 0; v < vectors; v++) {
        const Words y = scaled(start + sums[v], scales + 2, (int)step->stages, words_of(step->zero));
        store_lanes(target + v * LANES, y, bytes_of(step->low), bytes_of(step->high));
    }
}

/* A product of two matrices of activations. The first operand gives one byte to all the lanes, and the second a vector.
 * The taps are pairs, with an offset for each operand. The scales are those of each operand, then the result's. */
KERNEL(sum_of_products) {
    const int64_t length = work->step->length;
    for (size_t item = first; item < last; item++) {
        int64_t column = 0;
        for (; column + 4 * LANES <= length; column += 4 * LANES)
            sum_columns(work, item, column, 4);
        for (; column < length; column += LANES)
            sum_columns(work, item, column, 1);
    }
    return true;
}
