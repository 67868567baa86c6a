/* x86-64 with AVX-VNNI, which adds four products straight into 32 bits. */
#include "step.h"

#if defined(__x86_64__) && HAS_AVX_VNNI

#define ADDS_PAIRS 0
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define TILE_ROWS(vectors) ((vectors) == 2 ? 6 : 12)

#include "avx.h"

/* With the intrinsic, GCC copies each sum to another register and back. */
INLINE Words dot(Words sums, Words bytes, Words weights) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(bytes), "x"(weights));
    return sums;
}

#include "kernels.h"

const Path avx_vnni_path = {"avx-vnni", has_avx_vnni, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};

#endif
