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

#include "kernels.h"

const Path avx2_path = {"avx2", has_avx2_and_fma, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};

#endif
