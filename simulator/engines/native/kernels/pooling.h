/* Maxima and averages over a window of taps. An item's length is a multiple of 16. */
#pragma once

#include "scaling.h"

/* A whole vector is read, of which `width` bytes count. */
INLINE void largest(const Work *work, size_t first, size_t last, size_t channel, size_t width, size_t count) {
    const Work own = *work;
    const Bytes low = bytes_of(work->step->low), high = bytes_of(work->step->high);
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item] + channel;
        Bytes best = low;
        for (size_t tap = 0; tap < count; tap++)
            best = larger(best, *(const Bytes *)(source + own.taps[tap]));
        best = smaller(best, high);
        memcpy(own.target + own.target_items[item] + channel, &best, width);
    }
}

INLINE void largest_of(const Work *work, size_t first, size_t last, size_t count) {
    const size_t length = work->step->length;
    size_t channel = 0;
    for (; channel + sizeof(Bytes) <= length; channel += sizeof(Bytes))
        largest(work, first, last, channel, sizeof(Bytes), count);
    for (; channel < length; channel += 16)
        largest(work, first, last, channel, 16, count);
}

KERNEL(maximum) {
    if (work->step->count == 4) /* most windows, with their loop unrolled */
        largest_of(work, first, last, 4);
    else
        largest_of(work, first, last, work->step->count);
    return true;
}

/* Toward zero, once `half` is added to the magnitude. The divisor is at most 2^16 and the quotient below 129, so
 * float32 holds the operands, and a quotient that is no whole number stays a step or more short of the next one. */
INLINE Words divided(Words sum, int32_t divisor, int32_t half) {
    const Reals quotient = __builtin_convertvector((Signed)magnitude(sum) + half, Reals) / (float)divisor;
    const Words whole = (Words) __builtin_convertvector(quotient, Signed);
    return chosen((Signed)sum < 0, -whole, whole);
}

/* The table holds a divisor and a half for each item of one input. A mean has stages in their place. */
KERNEL(average) {
    const Step step = *work->step;
    const Scale *scale = work->scales;
    const int stages = (int)step.stages;
    const Bytes low = bytes_of(step.low), high = bytes_of(step.high);
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = work->source + work->source_items[item];
        const int32_t *division =
            (const int32_t *)work->table + 2 * (stages ? 0 : (uint32_t)item % (uint32_t)step.items);
        for (int64_t channel = 0; channel < step.length; channel += LANES) {
            Words sum = initial(scale, stages);
            for (int64_t tap = 0; tap < step.count; tap++)
                sum += widened(source + work->taps[tap] + channel);
            if (stages)
                sum = scaled(sum, scale, stages, words_of(step.zero));
            else
                sum = divided(sum, division[0], division[1]) + words_of(step.zero);
            store_lanes(work->target + work->target_items[item] + channel, sum, low, high);
        }
    }
    return true;
}

/* The table holds the input's stored zero point, its scale, the result's scale and its unsigned zero point. A divisor
 * for each item of one input follows. All are float32. */
KERNEL(float_average) {
    const Work own = *work;
    const Step step = *work->step;
    const float *table = work->table, *divisors = table + 4;
    const float input_zero = table[0], input_scale = table[1], output_scale = table[2], output_zero = table[3];
    const Bytes low = bytes_of(step.low), high = bytes_of(step.high);
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item];
        const float divisor = divisors[(uint32_t)item % (uint32_t)step.items];
        for (int64_t channel = 0; channel < step.length; channel += LANES) {
            Reals total = {0};
            for (int64_t tap = 0; tap < step.count; tap++)
                total += (as_reals(widened(source + own.taps[tap] + channel)) - input_zero) * input_scale;
            const Words y = nearest(total / divisor / output_scale + output_zero);
            store_lanes(own.target + own.target_items[item] + channel, y, low, high);
        }
    }
    return true;
}
