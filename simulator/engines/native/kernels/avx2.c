/* x86-64 with AVX2. Pairs of products saturate at 16 bits, so packing.py splits the weights that could reach that. */
#ifdef __x86_64__

#define ADDS_PAIRS 1
#define WIDENS 1
#define TARGET __attribute__((target("avx2,fma")))
#define TILE_ROWS(vectors) ((vectors) == 2 ? 4 : 8)
#define RUN_ROWS(vectors) ((vectors) == 2 ? 6 : 8)

#include "avx.h"

/* With intrinsics, GCC forms all of a tile's products first, and has no registers left for the sums. */
INLINE Words plus_pairs(Words halves, Words bytes, Words weights) {
    Words pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(halves), "=x"(pairs) : "x"(bytes), "x"(weights));
    return halves;
}

INLINE Words plus_halves(Words sums, Words halves) {
    return sums + (Words)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
}

INLINE Words dot(Words sums, Words bytes, Words weights) {
    const Words fours = plus_halves(words_of(0), (Words)_mm256_maddubs_epi16((__m256i)bytes, (__m256i)weights));
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(fours)); /* so that GCC leaves each sum in its register */
    return sums;
}

INLINE Words dot_widened(Words sums, Words inputs, Words weights) {
    Words pairs;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=x"(pairs) : "x"(inputs), "x"(weights));
    return sums;
}

INLINE void interleave_widened(Words *pairs, Bytes a, Bytes b) {
    const __m256i zeros = _mm256_setzero_si256();
    const __m256i front = _mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
    const __m256i back = _mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
    pairs[0] = (Words)_mm256_unpacklo_epi8(front, zeros);
    pairs[1] = (Words)_mm256_unpackhi_epi8(front, zeros);
    pairs[2] = (Words)_mm256_unpacklo_epi8(back, zeros);
    pairs[3] = (Words)_mm256_unpackhi_epi8(back, zeros);
}

INLINE Bytes packed_from_interleaved(const Words *vectors) {
    const __m256i front = _mm256_packs_epi32((__m256i)vectors[0], (__m256i)vectors[1]);
    const __m256i back = _mm256_packs_epi32((__m256i)vectors[2], (__m256i)vectors[3]);
    return (Bytes)_mm256_packus_epi16(front, back);
}

#include "kernels.h"

const Path avx2_path = {"avx2", has_avx2_and_fma, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};

#endif
