/* Golden vectors, written by bittrue. Each row is one vector, in the order (channel, row, column).
 * Outputs are the chip's integers: firmware multiplies them by 2^FINAL_SCALE. */
#ifndef BITTRUE_VECTORS_H
#define BITTRUE_VECTORS_H

#include <stdint.h>

#define GOLDEN_VECTORS 2

#define GOLDEN_INPUT0_SIZE 32 /* 2 x 4 x 4 */
static const int8_t golden_input0[GOLDEN_VECTORS][GOLDEN_INPUT0_SIZE] = {
  {89, 35, 2, -59, -50, -118, -109, -124, -84, 80, 38, 105, 0, 27, 120, 58, 33, 11, 15, 111, -57, 80, 43, -128, -28,
   91, 13, -120, 67, 58, 88, -84},
  {-106, 92, -123, 10, -108, -52, -5, -20, -25, -121, -127, -97, -126, 43, 6, 37, -63, 29, 67, -30, -11, 127, 78,
   123, -31, 47, 115, 38, 87, 48, 52, -29},
};

#define GOLDEN_OUTPUT0_SIZE 4 /* 4 */
#define GOLDEN_OUTPUT0_FINAL_SCALE (0)
static const int8_t golden_output0[GOLDEN_VECTORS][GOLDEN_OUTPUT0_SIZE] = {
  {11, -61, 17, 63},
  {-68, -13, 110, 8},
};

#endif
