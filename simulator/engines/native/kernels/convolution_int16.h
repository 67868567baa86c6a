/* Convolutions and linear layers on int16, in blocks and tiles like those on bytes.
 *
 * A dense tap gives the same two inputs to every lane. A depthwise tap gives each lane its own channel, and the lane's
 * second weight is zero. Sums of 32 bits wrap, and end in a Scale. Sums of 64 bits are taken in runs of `run_length`
 * taps that int32 holds, and the runs are added up in doubles, where int16_products.py proves every step exact. */
#pragma once

#include "convolution.h"
#include "integers.h"

/* For sums of 64 bits. The addend has the bias, and a nudge that takes every half upward. */
typedef struct {
    double factor[LANES], addend[LANES];
} RealScale;

/* Adds to each lane the two products of its inputs and its weights. */
INLINE Words dot_int16(Words sums, Words inputs, Words weights) {
#if WIDENS
    return dot_widened(sums, inputs, weights);
#elif defined(__x86_64__) && LANES == 16
    return sums + (Words)_mm512_madd_epi16((__m512i)inputs, (__m512i)weights);
#elif defined(__x86_64__) && LANES == 8
    return sums + (Words)_mm256_madd_epi16((__m256i)inputs, (__m256i)weights);
#else
    const Signed lower = ((Signed)(inputs << 16) >> 16) * ((Signed)(weights << 16) >> 16);
    return sums + (Words)lower + (Words)(((Signed)inputs >> 16) * ((Signed)weights >> 16));
#endif
}

/* In loops over lanes, which compilers vectorize better than they split a vector of doubles. */
INLINE void scale_in_doubles(int32_t *restrict sums, const double *restrict earlier, const RealScale *restrict scale) {
    ROLLED for (int lane = 0; lane < LANES; lane++) {
        const double total = earlier ? earlier[lane] + sums[lane] : sums[lane];
        sums[lane] = (int32_t)(total * scale->factor[lane] + scale->addend[lane] + 0x1.8p52 - 0x1.8p52);
    }
}

/* `sums` are those of the last run. `earlier` has the totals of the runs before it, if there were any. */
static __attribute__((noinline)) TARGET void finish_int16(const Work *work, const Block *block, Words *sums,
                                                          const double *earlier, size_t item, int rows) {
    const Step *step = work->step;
    const int64_t size = step->target_size, vectors = block->vectors;
    const int stages = (int)step->stages;
    const Words zero = words_of(step->zero), low = words_of(step->low), high = words_of(step->high);
    const uint32_t *items = work->target_items + item;
    for (int v = 0; v < vectors; v++) {
        const RealScale *real_scale = (const RealScale *)(work->constants + block->scales) + v;
        const int64_t end = rows * vectors;
        if (!step->run_length) {
            const Scale *scale = (const Scale *)(work->constants + block->scales) + v;
            for (int64_t at = v; at < end; at += vectors)
                sums[at] = scaled(sums[at] + initial(scale, stages), scale, stages & ~ZERO, zero);
        } else if (earlier) {
            for (int64_t at = v; at < end; at += vectors)
                scale_in_doubles((int32_t *)(sums + at), earlier + at * LANES, real_scale);
        } else {
            for (int64_t at = v; at < end; at += vectors)
                scale_in_doubles((int32_t *)(sums + at), NULL, real_scale);
        }
        const int64_t channel = block->channel + v * LANES, count = step->length - channel;
        uint8_t *target = work->target + channel * size;
        if (size == 2 && count >= LANES) { /* the usual case has a loop without branches */
            for (int row = 0; row < rows; row++)
                write_lanes(target + items[row], sums[row * vectors + v] + zero, low, high, 2, LANES);
        } else {
            for (int row = 0; row < rows; row++)
                write_lanes(target + items[row], sums[row * vectors + v] + zero, low, high, size, count);
        }
    }
}

static __attribute__((noinline)) TARGET void add_run(double *totals, const Words *sums, int count, bool is_first) {
    if (is_first)
        memset(totals, 0, count * LANES * sizeof *totals);
    for (int at = 0; at < count * LANES; at++)
        totals[at] += ((const int32_t *)sums)[at];
}

INLINE void sum_run(Words *results, const uint8_t **pixels, const uint32_t *taps, size_t count, const Words *weights,
                    int rows, int vectors, bool is_depthwise) {
    Words sums[MOST_SUMS];
    UNROLLED for (int at = 0; at < rows * vectors; at++) { sums[at] = words_of(0); }
    const uint32_t *end = taps + count;
    do {
        const size_t tap = *taps;
        Words weight[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) { weight[v] = *weights++; }
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int v = 0; v < vectors; v++) {
                const uint8_t *x = pixels[row] + tap;
                const Words inputs = is_depthwise ? read_shorts(x + 2 * v * LANES) : broadcast(x);
                sums[row * vectors + v] = dot_int16(sums[row * vectors + v], inputs, weight[v]);
            }
        }
    } while (++taps < end);
    UNROLLED for (int at = 0; at < rows * vectors; at++) { results[at] = sums[at]; }
}

/* Takes as many whole tiles as there is room for, and returns the first item that is left. */
INLINE size_t int16_tiles(const Work *work, const Block *block, size_t first, size_t last, int rows, int vectors,
                          bool is_depthwise) {
    const uint8_t *source = work->source + (is_depthwise ? 2 * block->channel : 0), *pixels[MOST_ROWS];
    const uint32_t *taps = (const uint32_t *)(work->constants + block->taps);
    const Words *weights = (const Words *)(work->constants + block->weights);
    const size_t count = block->tap_count, run = work->step->run_length ? (size_t)work->step->run_length : count;
    for (; first + rows <= last; first += rows) {
        UNROLLED for (int row = 0; row < rows; row++) { pixels[row] = source + work->source_items[first + row]; }
        Words sums[MOST_SUMS] __attribute__((aligned(sizeof(Words))));
        double totals[MOST_SUMS * LANES];
        for (size_t done = 0; done < count; done += run) {
            const size_t length = least(run, count - done);
            sum_run(sums, pixels, taps + done, length, weights + done * vectors, rows, vectors, is_depthwise);
            if (done + run < count)
                add_run(totals, sums, rows * vectors, done == 0);
        }
        finish_int16(work, block, sums, run < count ? totals : NULL, first, rows);
    }
    return first;
}

INLINE void int16_block(const Work *work, const Block *block, size_t first, size_t last, int vectors,
                        bool is_depthwise) {
    first = int16_tiles(work, block, first, last, RUN_ROWS(vectors), vectors, is_depthwise);
    first = int16_tiles(work, block, first, last, 3, vectors, is_depthwise);
    int16_tiles(work, block, first, last, 1, vectors, is_depthwise);
}

INLINE bool int16_blocks(const Work *work, size_t first, size_t last, bool is_depthwise) {
    for (size_t end; first < last; first = end) {
        end = least(first + ITEMS_IN_CACHE, last);
        const Block *block = work->table;
        for (int64_t left = work->step->count; left; left--, block++) {
            if (block->vectors == 1)
                int16_block(work, block, first, end, 1, is_depthwise);
            else if (block->vectors == 2 || TILE_VECTORS == 2)
                int16_block(work, block, first, end, 2, is_depthwise);
            else if (block->vectors == 3)
                int16_block(work, block, first, end, 3, is_depthwise);
            else
                int16_block(work, block, first, end, 4, is_depthwise);
        }
    }
    return true;
}

/* `length` is the number of output channels. */
KERNEL(convolve_int16) { return int16_blocks(work, first, last, false); }
KERNEL(depthwise_int16) { return int16_blocks(work, first, last, true); }
