/* Every kernel, compiled for the instruction set of the file that includes this. That file also defines TILE_VECTORS,
 * the width of its widest tile, and TILE_ROWS(vectors), the pixels that its registers hold at each width. */
#pragma once

#ifndef RUN_ROWS /* the same, where sums are formed in 16 bits or from widened inputs */
#define RUN_ROWS TILE_ROWS
#endif

#include "convolution.h"
#include "convolution_int16.h"
#include "depthwise_pairs.h"
#include "elementwise.h"
#include "integers.h"
#include "moving.h"
#include "pooling.h"
#include "softmax.h"

#include "ports.h"

#define AS_KERNEL(name) name,
static Kernel *const kernels[] = {KERNELS(AS_KERNEL)};
