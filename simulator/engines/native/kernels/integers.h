/* Single operations on integers of any size, for what the kernels on bytes do not cover.
 *
 * An integer of one byte is unsigned, as everywhere, and one of two or four bytes is signed. An item is a run of
 * `length` values. An operand's values lie its stride apart, which may be 0. The target's are adjacent, and nothing is
 * written past them. */
#pragma once

#include "elementwise.h"

typedef VECTOR(int16_t, 2 * LANES) Shorts;

INLINE int32_t read_one(const uint8_t *x, int64_t size) {
    return size == 1 ? *x : size == 2 ? *(const int16_t *)x : *(const int32_t *)x;
}

INLINE void write_one(uint8_t *target, int32_t y, int64_t size) {
    if (size == 1)
        *target = (uint8_t)y;
    else if (size == 2)
        *(int16_t *)target = (int16_t)y;
    else
        *(int32_t *)target = y;
}

/* GCC makes several instructions of each conversion for which AVX2 has one or two. */
#if defined(__x86_64__) && LANES == 8
INLINE Words read_shorts(const uint8_t *x) { return (Words)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)x)); }
INLINE Shorts as_shorts(Words x) {
    return (Shorts)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE Words clamped(Words x, Words low, Words high) {
    return (Words)_mm256_min_epi32(_mm256_max_epi32((__m256i)x, (__m256i)low), (__m256i)high);
}
#else
INLINE Words read_shorts(const uint8_t *x) { return (Words) __builtin_convertvector(*(const Shorts *)x, Signed); }
INLINE Shorts as_shorts(Words x) { return __builtin_convertvector((Signed)x, Shorts); }
INLINE Words clamped(Words x, Words low, Words high) {
    const Words above = chosen((Signed)x < (Signed)low, low, x);
    return chosen((Signed)above > (Signed)high, high, above);
}
#endif

/* Only the first `count` lanes mean anything. */
INLINE Words read_lanes(const uint8_t *x, int64_t size, int64_t stride, int64_t count) {
    if (stride == size)
        return size == 1 ? widened(x) : size == 2 ? read_shorts(x) : *(const Words *)x;
    if (stride == 0)
        return words_of(read_one(x, size));
    int32_t lanes[LANES] = {0};
    for (int64_t lane = 0; lane < LANES && lane < count; lane++)
        lanes[lane] = read_one(x + lane * stride, size);
    return *(const Words *)lanes;
}

/* Clamps, and writes no more than `count` values. */
INLINE void write_lanes(uint8_t *target, Words y, Words low, Words high, int64_t size, int64_t count) {
    y = clamped(y, low, high);
    if (count < LANES) {
        const Signed lanes = (Signed)y;
        for (int64_t lane = 0; lane < count; lane++)
            write_one(target + lane * size, lanes[lane], size);
    } else if (size == 1) {
        store_lanes(target, y, bytes_of(0), bytes_of(255));
    } else if (size == 2) {
        *(Shorts *)target = as_shorts(y);
    } else {
        *(Words *)target = y;
    }
}

KERNEL(rescale) {
    const Work own = *work;
    const Step step = *work->step;
    const Scale scale = *(const Scale *)work->scales;
    const Words start = initial(&scale, (int)step.stages), low = words_of(step.low), high = words_of(step.high);
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item];
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at += LANES) {
            const int64_t count = step.length - at;
            const Words x = read_lanes(source + at * step.source_stride, step.source_size, step.source_stride, count);
            const Words y = scaled(start + x, &scale, (int)step.stages, words_of(step.zero));
            write_lanes(target + at * step.target_size, y, low, high, step.target_size, count);
        }
    }
    return true;
}

/* The operations and the scales are those of `binary`, without a multiplier. */
KERNEL(combine_integers) {
    const Work own = *work;
    const Step step = *work->step;
    const Words low = words_of(step.low), high = words_of(step.high);
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item], *other = own.other + own.other_items[item];
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at += LANES) {
            const int64_t count = step.length - at;
            const Words a = read_lanes(source + at * step.source_stride, step.source_size, step.source_stride, count);
            const Words b = read_lanes(other + at * step.other_stride, step.other_size, step.other_stride, count);
            const Words y = combined(a, b, own.scales, words_of(step.zero), (int)step.operation, 0);
            write_lanes(target + at * step.target_size, y, low, high, step.target_size, count);
        }
    }
    return true;
}

/* The sum over the taps, or with the operation MAX their largest. */
KERNEL(reduce_integers) {
    const Work own = *work;
    const Step step = *work->step;
    const Words low = words_of(step.low), high = words_of(step.high);
    for (size_t item = first; item < last; item++) {
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at += LANES) {
            const uint8_t *source = own.source + own.source_items[item] + at * step.source_stride;
            const int64_t count = step.length - at;
            Words y = words_of(step.operation == MAX ? INT32_MIN : 0);
            for (int64_t tap = 0; tap < step.count; tap++) {
                const Words x = read_lanes(source + own.taps[tap], step.source_size, step.source_stride, count);
                if (step.operation == MAX)
                    y = chosen((Signed)x > (Signed)y, x, y);
                else
                    y += x;
            }
            write_lanes(target + at * step.target_size, y + words_of(step.zero), low, high, step.target_size, count);
        }
    }
    return true;
}

/* Each lane has weights of its own, and its sum wraps around. The table has a row of int32 for the start of the sums,
 * and one for each tap. A row is as long as the run. */
KERNEL(weigh_integers) {
    const Work own = *work;
    const Step step = *work->step;
    const int32_t *table = work->table;
    for (size_t item = first; item < last; item++) {
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at += LANES) {
            const uint8_t *source = own.source + own.source_items[item] + at * step.source_stride;
            const int64_t count = step.length - at;
            Words y = *(const Words *)(table + at);
            for (int64_t tap = 0; tap < step.count; tap++) {
                const Words x = read_lanes(source + own.taps[tap], step.source_size, step.source_stride, count);
                y += x * *(const Words *)(table + (tap + 1) * step.length + at);
            }
            write_lanes(target + 4 * at, y, words_of(INT32_MIN), words_of(INT32_MAX), 4, count);
        }
    }
    return true;
}

/* By positive divisors, with halves away from zero. Neither operand has an offset. */
KERNEL(divide_integers) {
    const Step step = *work->step;
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = work->source + work->source_items[item], *other = work->other + work->other_items[item];
        uint8_t *target = work->target + work->target_items[item];
        for (int64_t at = 0; at < step.length; at++) {
            const int32_t x = read_one(source + at * step.source_stride, step.source_size);
            const int32_t divisor = read_one(other + at * step.other_stride, step.other_size);
            const int32_t y = (x + (x < 0 ? -(divisor / 2) : divisor / 2)) / divisor;
            write_one(target + at * step.target_size, y + (int32_t)step.zero, step.target_size);
        }
    }
    return true;
}

/* The table holds the results in the target's size. A value plus `zero` is its index there. */
KERNEL(look_up_integers) {
    const Work own = *work;
    const Step step = *work->step;
    const uint8_t *table = work->table;
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = own.source + own.source_items[item];
        uint8_t *target = own.target + own.target_items[item];
        for (int64_t at = 0; at < step.length; at++) {
            const int64_t index = read_one(source + at * step.source_stride, step.source_size) + step.zero;
            const int32_t y = read_one(table + index * step.target_size, step.target_size);
            write_one(target + at * step.target_size, y, step.target_size);
        }
    }
    return true;
}
