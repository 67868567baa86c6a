/* Arm64 with dot products, which add four products straight into 32 bits. */
#ifdef __aarch64__

#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

#define ADDS_PAIRS 0

#include "neon.h"

#ifdef __linux__
#include <sys/auxv.h>
#endif

/* Older compilers declare the intrinsic only if the whole file may use it. */
INLINE Words dot(Words sums, Words bytes, Words weights) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(centred(bytes)), "w"(weights));
    return sums;
}

#include "kernels.h"

/* __ARM_FEATURE_DOTPROD tells nothing here: GCC's arm_neon.h leaves it defined. */
static bool is_supported(void) {
#if defined(HWCAP_ASIMDDP)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    return true;
#else
    return false;
#endif
}

const Path neon_dot_path = {"neon-dot", is_supported, LANES, TILE_VECTORS, 128, ADDS_PAIRS, kernels};

#endif
