/* Arm64 without dot products. Pairs of products wrap at 16 bits, so packing.py splits the weights that could reach
 * that. */
#ifdef __aarch64__

#define ADDS_PAIRS 1
#define TARGET

#include "neon.h"

INLINE Words plus_pairs(Words halves, Words bytes, Words weights) {
    const int8x16_t x = centred(bytes), w = (int8x16_t)weights;
    return (Words)((Halves)halves + (Halves)vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(w)), vmull_high_s8(x, w)));
}

INLINE Words plus_halves(Words sums, Words halves) { return (Words)vpadalq_s16((int32x4_t)sums, (int16x8_t)halves); }
INLINE Words dot(Words sums, Words bytes, Words weights) {
    return plus_halves(sums, plus_pairs(words_of(0), bytes, weights));
}

#include "kernels.h"

static bool is_supported(void) { return true; }

const Path neon_path = {"neon", is_supported, LANES, TILE_VECTORS, 128, ADDS_PAIRS, kernels};

#endif
