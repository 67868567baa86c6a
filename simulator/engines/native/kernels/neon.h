/* What the two Arm64 paths share. Their products are of signed bytes, so 128 is their centre. */
#pragma once

#define LANES 4
#define TILE_VECTORS 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 5 : (vectors) == 3 ? 4 : 8)

#include "vectors.h"

#include <arm_neon.h>

INLINE int8x16_t centred(Words bytes) { return (int8x16_t)(bytes ^ 0x80808080); }
INLINE Words repeated(const uint8_t *bytes) { return broadcast(bytes); }
INLINE Bytes in_channel_order(Bytes bytes) { return bytes; }

INLINE Words widened(const uint8_t *bytes) {
    return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)broadcast(bytes)))));
}

INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)vmaxq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)vminq_u8((uint8x16_t)a, (uint8x16_t)b); }

INLINE Bytes packed(Words a, Words b, Words c, Words d) {
    const int16x8_t front = vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b);
    const int16x8_t back = vqmovn_high_s32(vqmovn_s32((int32x4_t)c), (int32x4_t)d);
    return (Bytes)vqmovun_high_s16(vqmovun_s16(front), back);
}

INLINE Words high_half(Words a, Words b) {
    const uint64x2_t front = vmull_u32(vget_low_u32((uint32x4_t)a), vget_low_u32((uint32x4_t)b));
    return (Words)vrshrn_high_n_u64(vrshrn_n_u64(front, 32), vmull_high_u32((uint32x4_t)a, (uint32x4_t)b), 32);
}

INLINE Reals fused_multiply_add(Reals a, Reals b, Reals c) {
    return (Reals)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
