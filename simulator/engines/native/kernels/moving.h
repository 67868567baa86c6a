/* Moving bytes within the arena. These write an item's own bytes and no more, each with `zero` added. */
#pragma once

#include "vectors.h"

typedef VECTOR(uint8_t, 16) Sixteen;

INLINE void move_run(uint8_t *restrict target, const uint8_t *restrict source, size_t length, uint8_t zero,
                     size_t width) {
    for (size_t done = 0; done < length; done += width) {
        const size_t at = least(done, length - width);
        ROLLED for (size_t i = 0; i < width; i++) { target[at + i] = (uint8_t)(source[at + i] + zero); }
    }
}

INLINE void move(uint8_t *target, const uint8_t *source, size_t length, uint8_t zero) {
    if (length >= 64)
        move_run(target, source, length, zero, 64);
    else if (length >= 16)
        move_run(target, source, length, zero, 16);
    else if (length >= 4)
        move_run(target, source, length, zero, 4);
    else
        move_run(target, source, length, zero, 1);
}

KERNEL(copy) {
    const Work own = *work;
    const Step step = *work->step;
    for (size_t item = first; item < last; item++)
        move(own.target + own.target_items[item], own.source + own.source_items[item], step.length, (uint8_t)step.zero);
    return true;
}

/* From bytes to 16 bits. An item is one value, and both sides are dense. */
KERNEL(widen) {
    const uint8_t *restrict source = work->source;
    uint16_t *restrict target = (uint16_t *)work->target;
    for (size_t at = first; at < last; at++)
        target[at] = source[at];
    return true;
}

/* The table holds the bytes. */
KERNEL(constant) {
    for (size_t item = first; item < last; item++)
        memcpy(work->target + work->target_items[item], work->table, work->step->length);
    return true;
}

KERNEL(fill) {
    for (size_t item = first; item < last; item++)
        memset(work->target + work->target_items[item], (int)work->step->zero, work->step->length);
    return true;
}

#ifdef __clang__
#define SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, (Sixteen){__VA_ARGS__})
#endif

/* Interleaving the first eight rows with the last eight, four times over, transposes them. */
INLINE void transpose_square(Sixteen *rows) {
    UNROLLED for (int round = 0; round < 4; round++) {
        Sixteen mixed[16];
        UNROLLED for (int i = 0; i < 8; i++) {
            mixed[2 * i] = SHUFFLED(rows[i], rows[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * i + 1] =
                SHUFFLED(rows[i], rows[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLLED for (int i = 0; i < 16; i++) { rows[i] = mixed[i]; }
    }
}

INLINE void transpose_matrix(uint8_t *target, const uint8_t *source, Step step) {
    const size_t rows = step.count, columns = step.length, height = least(rows, 16);
    for (size_t column = 0; column < columns; column += 16) {
        for (size_t done = 0; done < rows; done += 16) {
            const size_t row = least(done, rows - height);
            Sixteen square[16];
            UNROLLED for (size_t i = 0; i < 16; i++) {
                const uint8_t *x = source + least(row + i, rows - 1) * step.source_stride + column;
                square[i] = *(const Sixteen *)x + (uint8_t)step.zero;
            }
            transpose_square(square);
            for (size_t i = 0; i < least(columns - column, 16); i++)
                move(target + (column + i) * step.target_stride + row, (const uint8_t *)&square[i], height, 0);
        }
    }
}

/* The planes of a colour image. */
INLINE void interleave_three(uint8_t *restrict target, const uint8_t *restrict source, Step step) {
    for (int64_t column = 0; column < step.length; column++) {
        UNROLLED for (int row = 0; row < 3; row++) {
            target[3 * column + row] = (uint8_t)(source[row * step.source_stride + column] + step.zero);
        }
    }
}

/* An item is a matrix of `count` rows. The strides are from row to row, in the source and in the target. */
KERNEL(transpose) {
    const Step step = *work->step;
    for (size_t item = first; item < last; item++) {
        const uint8_t *source = work->source + work->source_items[item];
        uint8_t *target = work->target + work->target_items[item];
        if (step.count == 3 && step.target_stride == 3)
            interleave_three(target, source, step);
        else
            transpose_matrix(target, source, step);
    }
    return true;
}
