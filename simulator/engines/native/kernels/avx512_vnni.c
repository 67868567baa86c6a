/* x86-64 with AVX-512 VNNI, which adds four products straight into 32 bits. */
#ifdef __x86_64__

#define LANES 16
#define ADDS_PAIRS 0
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")))
#define TILE_VECTORS 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 6 : (vectors) == 3 ? 8 : (vectors) == 2 ? 10 : 12)

#include "vectors.h"
#include "x86_features.h"

#include <immintrin.h>

/* With the intrinsic, GCC copies each sum to another register and back. */
INLINE Words dot(Words sums, Words bytes, Words weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bytes), "v"(weights));
    return sums;
}

INLINE Words repeated(const uint8_t *bytes) {
    return (Words)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)bytes));
}

INLINE Bytes in_channel_order(Bytes bytes) {
    const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (Bytes)_mm512_shuffle_epi8((__m512i)bytes, _mm512_broadcast_i32x4(order));
}

INLINE Words widened(const uint8_t *bytes) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}

INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)_mm512_max_epu8((__m512i)a, (__m512i)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)_mm512_min_epu8((__m512i)a, (__m512i)b); }

INLINE Bytes packed(Words a, Words b, Words c, Words d) {
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m512i bytes =
        _mm512_packus_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b), _mm512_packs_epi32((__m512i)c, (__m512i)d));
    return (Bytes)_mm512_permutexvar_epi32(order, bytes);
}

INLINE Words high_half(Words a, Words b) {
    const __m512i half = _mm512_set1_epi64((int64_t)1 << 31);
    const __m512i even = _mm512_mul_epu32((__m512i)a, (__m512i)b);
    const __m512i odd = _mm512_mul_epu32(_mm512_shuffle_epi32((__m512i)a, _MM_PERM_DDBB),
                                         _mm512_shuffle_epi32((__m512i)b, _MM_PERM_DDBB));
    return (Words)_mm512_mask_shuffle_epi32(_mm512_add_epi64(odd, half), 0x5555, _mm512_add_epi64(even, half),
                                            _MM_PERM_DDBB);
}

INLINE Reals fused_multiply_add(Reals a, Reals b, Reals c) {
    return (Reals)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}

#include "kernels.h"

const Path avx512_vnni_path = {"avx512-vnni", has_avx512_vnni, LANES, TILE_VECTORS, 0, ADDS_PAIRS, kernels};

#endif
