/* Depthwise convolutions, on the path that multiplies inputs of 16 bits.
 *
 * A tile of convolution.h uses one of each lane's four products. Here, a whole vector of channels is loaded at each of
 * two taps. Their bytes are interleaved and widened, so that a lane holds one channel of both taps, and uses both of
 * its products. The step's table holds blocks of four vectors, whose taps come in pairs. */
#pragma once

#include "convolution.h"

#if WIDENS

enum { VECTORS_OF_PAIRS = 4, ROWS_OF_PAIRS = 2 };

INLINE void tile_of_pairs(const Work *work, const Block *block, size_t item, int rows, int stages) {
    const Scale *scales = (const Scale *)(work->constants + block->scales);
    const Words *weights = (const Words *)(work->constants + block->weights);
    const uint32_t *taps = (const uint32_t *)(work->constants + block->taps);
    const uint8_t *pixels[ROWS_OF_PAIRS];
    Words sums[ROWS_OF_PAIRS * VECTORS_OF_PAIRS];
    UNROLLED for (int row = 0; row < rows; row++) {
        pixels[row] = work->source + block->channel + work->source_items[item + row];
        UNROLLED for (int v = 0; v < VECTORS_OF_PAIRS; v++) {
            sums[row * VECTORS_OF_PAIRS + v] = initial(scales + v, stages);
        }
    }

    const uint32_t *end = taps + 2 * block->tap_count;
    do {
        UNROLLED for (int row = 0; row < rows; row++) {
            Words pairs[VECTORS_OF_PAIRS];
            interleave_widened(pairs, *(const Bytes *)(pixels[row] + taps[0]), *(const Bytes *)(pixels[row] + taps[1]));
            UNROLLED for (int v = 0; v < VECTORS_OF_PAIRS; v++) {
                Words *sum = sums + row * VECTORS_OF_PAIRS + v;
                *sum = dot_widened(*sum, pairs[v], weights[v]);
            }
        }
        weights += VECTORS_OF_PAIRS;
        taps += 2;
    } while (taps < end);

    scale_tile(sums, scales, stages, words_of(work->step->zero), rows, VECTORS_OF_PAIRS);
    const Bytes low = bytes_of(work->step->low), high = bytes_of(work->step->high);
    UNROLLED for (int row = 0; row < rows; row++) {
        uint8_t *target = work->target + block->channel + work->target_items[item + row];
        *(Bytes *)target = smaller(larger(packed_from_interleaved(sums + row * VECTORS_OF_PAIRS), low), high);
    }
}

INLINE bool blocks_of_pairs(const Work *work, size_t first, size_t last, int stages) {
    const Step step = *work->step; /* copies, which no store can change, stay in registers */
    Work own = *work;
    own.step = &step;
    const Block *all_blocks = own.table;
    for (; first < last; first += ITEMS_IN_CACHE) {
        const size_t end = least(last, first + ITEMS_IN_CACHE);
        for (int64_t index = 0; index < step.count; index++) {
            const Block block = all_blocks[index];
            size_t item = first;
            for (; item + ROWS_OF_PAIRS <= end; item += ROWS_OF_PAIRS)
                tile_of_pairs(&own, &block, item, ROWS_OF_PAIRS, stages);
            for (; item < end; item++)
                tile_of_pairs(&own, &block, item, 1, stages);
        }
    }
    return true;
}

/* The usual stages have code of their own, without branches. */
KERNEL(depthwise_in_pairs) {
    switch (work->step->stages) {
    case 0:
        return blocks_of_pairs(work, first, last, 0);
    case MULTIPLY:
        return blocks_of_pairs(work, first, last, MULTIPLY);
    case MULTIPLY | SIGN:
        return blocks_of_pairs(work, first, last, MULTIPLY | SIGN);
    case FLOAT:
        return blocks_of_pairs(work, first, last, FLOAT);
    default:
        return blocks_of_pairs(work, first, last, (int)work->step->stages);
    }
}

#else
#define depthwise_in_pairs NULL
#endif
