/* Any CPU. These routines also say most plainly what those of the other paths compute. */
#define LANES 4
#define ADDS_PAIRS 0
#define TARGET
#define TILE_VECTORS 2
#define TILE_ROWS(vectors) 4

#include "vectors.h"

#include <math.h>

typedef VECTOR(int16_t, 4 * LANES) SignedHalves;

INLINE Words both_halves(Halves x) { return (Words)(((Signed)((Words)x << 16) >> 16) + ((Signed)x >> 16)); }

/* One product of bytes fits in 16 bits. */
INLINE Words dot(Words sums, Words bytes, Words weights) {
    const Halves x = (Halves)bytes, w = (Halves)weights;
    const Halves lower = (x & 255) * (Halves)((SignedHalves)(w << 8) >> 8);
    const Halves upper = (x >> 8) * (Halves)((SignedHalves)w >> 8);
    return sums + both_halves(lower) + both_halves(upper);
}

INLINE Words repeated(const uint8_t *bytes) { return broadcast(bytes); }
INLINE Bytes in_channel_order(Bytes bytes) { return bytes; }
INLINE Words widened(const uint8_t *bytes) { return (Words){bytes[0], bytes[1], bytes[2], bytes[3]}; }

INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)chosen((Signed)(a > b), (Words)a, (Words)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)chosen((Signed)(a < b), (Words)a, (Words)b); }

INLINE Bytes packed(Words a, Words b, Words c, Words d) {
    int32_t sums[4 * LANES];
    memcpy(sums, (Words[]){a, b, c, d}, sizeof sums);
    Bytes bytes = {0};
    ROLLED for (int i = 0; i < 4 * LANES; i++) {
        bytes[i] = (uint8_t)(sums[i] < 0 ? 0 : sums[i] > 255 ? 255 : sums[i]);
    }
    return bytes;
}

INLINE Words high_half(Words a, Words b) {
    for (int lane = 0; lane < LANES; lane++)
        a[lane] = (uint32_t)(((uint64_t)a[lane] * b[lane] + ((uint64_t)1 << 31)) >> 32);
    return a;
}

INLINE Reals fused_multiply_add(Reals a, Reals b, Reals c) {
    for (int lane = 0; lane < LANES; lane++)
        c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

#include "kernels.h"

static bool is_supported(void) { return true; }

const Path portable_path = {"portable", is_supported, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};
