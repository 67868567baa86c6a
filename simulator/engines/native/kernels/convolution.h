/* Every sum of products: convolutions of any kind, and linear layers.
 *
 * A tile is some pixels by some vectors of output channels, all in registers. At each tap, a dense tile gives the
 * same four bytes to every lane. A depthwise tile gives each lane the four bytes that hold its own channel, and the
 * other three meet weights of zero. The step's table holds blocks. */
#pragma once

#include "scaling.h"

/* Output channels that a tile takes at once. The last five are places in the constants. */
typedef struct {
    int64_t channel, vectors, tap_count, run_count, taps, weights, scales, run_lengths, run_starts;
} Block;

/* How a tile multiplies: bytes into 32 bits, bytes into 16 bits for a run of taps, or inputs that have 16 bits. */
typedef enum { OF_BYTES, IN_RUNS, OF_WIDENED } Products;

enum { MOST_ROWS = 12, MOST_VECTORS = 4, MOST_SUMS = 24, ITEMS_IN_CACHE = 240 };

INLINE void scale_tile(Words *sums, const Scale *scales, int stages, Words zero, int rows, int vectors) {
    UNROLLED for (int v = 0; v < vectors; v++) {
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row * vectors + v] = scaled(sums[row * vectors + v], scales + v, stages, zero);
        }
    }
}

INLINE void store_tile(const Words *sums, uint8_t *target, const uint32_t *items, Bytes low, Bytes high, int rows,
                       int vectors, bool is_depthwise) {
    const int count = rows * vectors, together = vectors == 3 ? 1 : vectors;
    UNROLLED for (int at = 0; at < count; at += 4) {
        Bytes bytes = narrowed(sums[at], sums[least(at + 1, count - 1)], sums[least(at + 2, count - 1)],
                               sums[least(at + 3, count - 1)], low, high);
        if (is_depthwise)
            bytes = in_channel_order(bytes);
        UNROLLED for (int i = 0; i < 4; i += together) {
            if (at + i < count)
                memcpy(target + items[(at + i) / vectors] + (at + i) % vectors * LANES, (uint8_t *)&bytes + i * LANES,
                       together * LANES);
        }
    }
}

/* Wide outputs, Abs and left shifts: one routine for every tile, which keeps the code small. */
static __attribute__((noinline)) TARGET void finish_rare(const Work *work, const Block *block, const Words *sums,
                                                         size_t item, int rows, bool is_depthwise) {
    const Step step = *work->step;
    const Scale *scales = (const Scale *)(work->constants + block->scales);
    for (int row = 0; row < rows; row++) {
        uint8_t *pixel = work->target + work->target_items[item + row];
        for (int v = 0; v < block->vectors; v++) {
            const Words y = scaled(*sums++, scales + v, (int)step.stages, words_of(step.zero));
            const int64_t channel = block->channel + v * LANES;
            if (step.stages & WIDE) {
                memcpy(pixel + 4 * channel, &y, sizeof y);
            } else {
                Bytes bytes = narrowed(y, y, y, y, bytes_of(step.low), bytes_of(step.high));
                bytes = is_depthwise ? in_channel_order(bytes) : bytes;
                memcpy(pixel + channel, &bytes, LANES);
            }
        }
    }
}

/* With IN_RUNS, the sums are those of pairs, in 16 bits. */
INLINE void accumulate(Words *sums, const uint8_t **pixels, const uint32_t *taps, size_t count, const Words *weights,
                       int rows, int vectors, bool is_depthwise, Products products) {
    const uint32_t *end = taps + count;
    do {
        const size_t tap = *taps;
        Words weight[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) { weight[v] = *weights++; }
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int v = 0; v < vectors; v++) {
                Words bytes = is_depthwise ? repeated(pixels[row] + tap + v * LANES) : broadcast(pixels[row] + tap);
                Words *sum = sums + row * vectors + v;
                if (products == IN_RUNS)
                    *sum = plus_pairs(*sum, bytes, weight[v]);
                else if (products == OF_WIDENED)
                    *sum = dot_widened(*sum, bytes, weight[v]);
                else
                    *sum = dot(*sum, bytes, weight[v]);
            }
        }
    } while (++taps < end);
}

/* Where the weights prove that 16 bits hold a run of several taps, only each run's sums are widened. They may wrap on
 * their way. Each starts from a value that keeps its end within a signed half, and the bias takes those out again. */
INLINE void sum_tile(Words *sums, const Work *work, const Block *block, size_t item, int rows, int vectors,
                     bool is_depthwise, Products products) {
    const uint8_t *source = work->source + (is_depthwise ? block->channel : 0), *pixels[MOST_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) { pixels[row] = source + work->source_items[item + row]; }
    const uint32_t *taps = (const uint32_t *)(work->constants + block->taps);
    const uint32_t *length = (const uint32_t *)(work->constants + block->run_lengths);
    const Words *weights = (const Words *)(work->constants + block->weights);
    if (products != IN_RUNS) {
        accumulate(sums, pixels, taps, block->tap_count, weights, rows, vectors, is_depthwise, products);
        return;
    }
    const Words *starts = (const Words *)(work->constants + block->run_starts);
    for (int64_t left = block->run_count; left;
         left--, starts += vectors, taps += *length, weights += *length++ * vectors) {
        Words halves[MOST_SUMS];
        UNROLLED for (int at = 0; at < rows * vectors; at++) { halves[at] = starts[at % vectors]; }
        accumulate(halves, pixels, taps, *length, weights, rows, vectors, is_depthwise, IN_RUNS);
        UNROLLED for (int at = 0; at < rows * vectors; at++) { sums[at] = plus_halves(sums[at], halves[at]); }
    }
}

/* Needs `rows` items or more. The last tile steps back, and computes some pixels again. */
INLINE void tiles(const Work *work, const Block *block, size_t first, size_t last, int rows, int vectors,
                  bool is_depthwise, Products products) {
    const int stages = (int)work->step->stages;
    const Scale *scales = (const Scale *)(work->constants + block->scales);
    const Bytes low = bytes_of(work->step->low), high = bytes_of(work->step->high);
    uint8_t *target = work->target + block->channel;
    for (; first < last; first += rows) {
        const size_t item = least(first, last - rows);
        Words sums[MOST_SUMS];
        UNROLLED for (int at = 0; at < rows * vectors; at++) { sums[at] = initial(scales + at % vectors, stages); }
        sum_tile(sums, work, block, item, rows, vectors, is_depthwise, products);
        /* The usual stages have code of their own, without branches. */
        if (stages == 0) {
            scale_tile(sums, scales, 0, words_of(0), rows, vectors);
        } else if (stages == MULTIPLY) {
            scale_tile(sums, scales, MULTIPLY, words_of(0), rows, vectors);
        } else if (stages == (MULTIPLY | SIGN)) {
            scale_tile(sums, scales, MULTIPLY | SIGN, words_of(0), rows, vectors);
        } else if (stages == FLOAT) {
            scale_tile(sums, scales, FLOAT, words_of(0), rows, vectors);
        } else {
            Words spilled[MOST_SUMS];
            UNROLLED for (int at = 0; at < rows * vectors; at++) { spilled[at] = sums[at]; }
            finish_rare(work, block, spilled, item, rows, is_depthwise);
            continue;
        }
        store_tile(sums, target, work->target_items + item, low, high, rows, vectors, is_depthwise);
    }
}

/* Whole tiles, and for what is left the tile that wastes least. */
INLINE void block_of(const Work *work, const Block *block, size_t first, size_t last, int vectors, bool is_depthwise,
                     Products products) {
    const size_t rows = products == OF_BYTES ? TILE_ROWS(vectors) : RUN_ROWS(vectors), rest = (last - first) % rows;
    const size_t whole = last - first < rows || rest <= rows / 2 ? last - rest : last;
    const size_t threes = last - whole < 3 ? whole : last;
    tiles(work, block, first, whole, rows, vectors, is_depthwise, products);
    tiles(work, block, whole, threes, 3, vectors, is_depthwise, products);
    tiles(work, block, threes, last, 1, vectors, is_depthwise, products);
}

INLINE void any_block(const Work *work, const Block *block, size_t first, size_t last, bool is_depthwise,
                      Products products) {
    if (block->vectors == 1)
        block_of(work, block, first, last, 1, is_depthwise, products);
    else if (block->vectors == 2 || TILE_VECTORS == 2)
        block_of(work, block, first, last, 2, is_depthwise, products);
    else if (block->vectors == 3)
        block_of(work, block, first, last, 3, is_depthwise, products);
    else
        block_of(work, block, first, last, 4, is_depthwise, products);
}

/* Runs have tiles of their own: they need the registers, and a shared tile would keep its sums in memory for both. */
INLINE bool blocks(const Work *work, size_t first, size_t last, bool is_depthwise, Products products) {
    for (size_t end; first < last; first = end) {
        end = last - first < 2 * ITEMS_IN_CACHE ? last : first + ITEMS_IN_CACHE;
        const Block *block = work->table;
        for (int64_t left = work->step->count; left; left--, block++) {
            if (ADDS_PAIRS && products == OF_BYTES && block->run_count)
                any_block(work, block, first, end, is_depthwise, IN_RUNS);
            else
                any_block(work, block, first, end, is_depthwise, products);
        }
    }
    return true;
}

KERNEL(convolve) { return blocks(work, first, last, false, OF_BYTES); }
KERNEL(depthwise) { return blocks(work, first, last, true, OF_BYTES); }
KERNEL(convolve_widened) { return WIDENS && blocks(work, first, last, false, OF_WIDENED); }
