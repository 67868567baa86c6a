/* x86-64 with AVX-VNNI, which adds four products straight into 32 bits. */
#include "step.h"

#if defined(__x86_64__) && HAS_AVX_VNNI

#define ADDS_PAIRS 0
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define TILE_ROWS(vectors) ((vectors) == 2 ? 6 : 12)

#include "avx.h"

#include <cpuid.h>

/* With the intrinsic, GCC copies each sum to another register and back. */
INLINE Words dot(Words sums, Words bytes, Words weights) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(bytes), "x"(weights));
    return sums;
}

#include "kernels.h"

static bool is_supported(void) {
    unsigned eax, ebx, ecx, edx;
    return has_avx2_and_fma() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

const Path avx_vnni_path = {"avx-vnni", is_supported, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};

#endif
