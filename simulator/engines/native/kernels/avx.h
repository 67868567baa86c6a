/* What the two x86-64 paths with vectors of 256 bits share. */
#pragma once

#define LANES 8
#define TILE_VECTORS 2
#define LOOKS_UP 1

#include "vectors.h"
#include "x86_features.h"

#include <immintrin.h>

INLINE Words repeated(const uint8_t *bytes) {
    int64_t eight;
    memcpy(&eight, bytes, sizeof eight);
    return (Words)_mm256_set1_epi64x(eight);
}

INLINE Bytes in_channel_order(Bytes bytes) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    return (Bytes)_mm256_shuffle_epi8((__m256i)bytes, _mm256_broadcastsi128_si256(order));
}

INLINE Words widened(const uint8_t *bytes) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)_mm256_max_epu8((__m256i)a, (__m256i)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)_mm256_min_epu8((__m256i)a, (__m256i)b); }

INLINE Bytes packed(Words a, Words b, Words c, Words d) {
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b), _mm256_packs_epi32((__m256i)c, (__m256i)d));
    return (Bytes)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE Words high_half(Words a, Words b) {
    const __m256i half = _mm256_set1_epi64x((int64_t)1 << 31);
    const __m256i even = _mm256_mul_epu32((__m256i)a, (__m256i)b);
    const __m256i odd =
        _mm256_mul_epu32(_mm256_shuffle_epi32((__m256i)a, 0xF5), _mm256_shuffle_epi32((__m256i)b, 0xF5));
    return (Words)_mm256_blend_epi32(_mm256_shuffle_epi32(_mm256_add_epi64(even, half), 0xF5),
                                     _mm256_add_epi64(odd, half), 0xAA);
}

INLINE Reals fused_multiply_add(Reals a, Reals b, Reals c) {
    return (Reals)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
}

/* A shuffle looks up 16 entries by an index's low four bits. Each of its high four bits then chooses between two. */
INLINE Bytes looked_up(const uint8_t *table, Bytes indices) {
    __m256i found[16];
    UNROLLED for (int row = 0; row < 16; row++) {
        const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + row));
        found[row] = _mm256_shuffle_epi8(entries, (__m256i)(indices & 15));
    }
    UNROLLED for (int bit = 4; bit < 8; bit++) {
        const __m256i bit_on_top = _mm256_slli_epi16((__m256i)indices, 7 - bit);
        const int pairs = 128 >> bit;
        UNROLLED for (int pair = 0; pair < pairs; pair++) {
            found[pair] = _mm256_blendv_epi8(found[2 * pair], found[2 * pair + 1], bit_on_top);
        }
    }
    return (Bytes)found[0];
}
