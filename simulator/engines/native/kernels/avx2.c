/* x86-64 with AVX2. Pairs of products saturate at 16 bits, so packing.py splits the weights that could reach that. */
#ifdef __x86_64__

#define ADDS_PAIRS 1
#define TARGET __attribute__((target("avx2")))
#define TILE_ROWS(vectors) ((vectors) == 2 ? 4 : 8)

#include "avx.h"

INLINE Halves pairs(Words bytes, Words weights) {
    return (Halves)_mm256_maddubs_epi16((__m256i)bytes, (__m256i)weights);
}

INLINE Words plus_halves(Words sums, Halves halves) {
    return sums + (Words)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
}

INLINE Words dot(Words sums, Words bytes, Words weights) {
    const Words fours = plus_halves(words_of(0), pairs(bytes, weights));
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(fours)); /* so that GCC leaves each sum in its register */
    return sums;
}

#include "kernels.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx2"); }

const Path avx2_path = {"avx2", is_supported, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};

#endif
