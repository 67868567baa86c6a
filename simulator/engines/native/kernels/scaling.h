/* From a sum to an activation. scaling.py lists the stages, works out the constants, and proves that none overflows.
 *
 * A plain shift has its rounding half in the bias. With a multiplier, the sum has 2^31 added, which makes the product
 * unsigned; the addend takes that out again, and brings the half of the shift that follows. */
#pragma once

#include "vectors.h"

typedef struct {
    Words bias, left;
    union {
        Words fraction;
        Reals factor; /* with FLOAT */
    };
    Words addend;
    Signed negative; /* above this lie the sums whose halves round down, away from zero */
    union {
        Signed shift;
        Reals offset; /* with FLOAT */
    };
} Scale;

/* With LEFT, the bias is added here. Without, the sum starts from it. */
INLINE Words initial(const Scale *scale, int stages) { return scale->bias & words_of(stages & LEFT ? 0 : -1); }

INLINE Words scaled(Words sum, const Scale *scale, int stages, Words zero) {
    if (stages & FLOAT) {
        Reals product = as_reals(sum) * scale->factor;
        if (stages & OFFSET)
            product += scale->offset;
        return nearest(product) + scale->addend;
    }
    if (stages & LEFT)
        sum = (sum << scale->left) + scale->bias;
    Words y = sum;
    if (stages & MULTIPLY)
        y = high_half(sum, scale->fraction) + scale->addend;
    if (stages & FLOOR) /* the high half was rounded up if the low half has its top bit set */
        y += (Words)(((Signed)(sum * scale->fraction) < 0) & (scale->shift > 0));
    if (stages & SIGN)
        y += (Words)((Signed)sum > scale->negative);
    y = (Words)((Signed)y >> scale->shift);
    if (stages & ABS)
        y = magnitude(y);
    if (stages & ZERO)
        y += zero;
    return y;
}
