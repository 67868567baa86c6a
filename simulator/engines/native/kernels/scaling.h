/* From a sum to an activation, for both targets. scaling.py works out the constants, and proves that none overflows.
 *
 * The MAX7800x has its rounding half in the bias, and needs only the shift. tflite-micro multiplies first. Its sum
 * has 2^31 added, which makes the product unsigned; the addend takes that out again, and brings the shift's half. */
#pragma once

#include "vectors.h"

typedef struct {
    Words bias, left, fraction, addend;
    Signed negative; /* above this lie the sums whose halves round down, away from zero */
    Signed shift;
} Scale;

/* With LEFT, the bias is added here. Without, the sum starts from it. */
INLINE Words initial(const Scale *scale, int stages) { return scale->bias & words_of(stages & LEFT ? 0 : -1); }

INLINE Words scaled(Words sum, const Scale *scale, int stages, Words zero) {
    if (stages & LEFT)
        sum = (sum << scale->left) + scale->bias;
    Words y = sum;
    if (stages & MULTIPLY)
        y = high_half(sum, scale->fraction) + scale->addend;
    if (stages & SIGN)
        y += (Words)((Signed)sum > scale->negative);
    y = (Words)((Signed)y >> scale->shift);
    if (stages & ABS)
        y = magnitude(y);
    if (stages & ZERO)
        y += zero;
    return y;
}
