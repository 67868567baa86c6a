/* What an x86-64 CPU can do. __builtin_cpu_supports would need a runtime library that not every compiler brings. */
#pragma once

#include <cpuid.h>
#include <stdbool.h>

typedef struct {
    unsigned eax, ebx, ecx, edx;
} CpuidLeaf;

/* All zeros for a leaf that the CPU lacks. */
static inline CpuidLeaf cpuid_leaf(unsigned leaf, unsigned subleaf) {
    CpuidLeaf found = {0};
    __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}

static inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Vector registers can be used only if the operating system saves them when it switches threads. */
static inline bool system_saves(unsigned register_states) {
    if (!has_all(cpuid_leaf(1, 0).ecx, bit_OSXSAVE))
        return false;
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, register_states);
}

static inline bool has_avx2_and_fma(void) {
    const unsigned xmm_and_ymm = 0x06;
    return system_saves(xmm_and_ymm) && has_all(cpuid_leaf(1, 0).ecx, bit_AVX | bit_FMA) &&
           has_all(cpuid_leaf(7, 0).ebx, bit_AVX2);
}

static inline bool has_avx_vnni(void) {
    const unsigned avx_vnni = 1u << 4;
    return has_avx2_and_fma() && has_all(cpuid_leaf(7, 1).eax, avx_vnni);
}

static inline bool has_avx512_vnni(void) {
    const unsigned masks_and_zmm = 0xE0;
    const CpuidLeaf extended = cpuid_leaf(7, 0);
    return has_avx2_and_fma() && system_saves(masks_and_zmm) && has_all(extended.ecx, bit_AVX512VNNI) &&
           has_all(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}

/* AMD's family 17h, up to model 2Fh. Its later models are Zen 2. */
static inline bool is_first_zen(void) {
    const unsigned signature = cpuid_leaf(1, 0).eax;
    const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    const unsigned model = (signature >> 4 & 0xF) | (signature >> 12 & 0xF0);
    return cpuid_leaf(0, 0).ebx == signature_AMD_ebx && family == 0x17 && model < 0x30;
}
