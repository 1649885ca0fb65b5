// The vendor layer: all that the kernels of src/gpu/ know about the hardware. Each vendor has four files:
//
//   instructions.h  one function for each instruction used; the host wave model replaces this file
//   runtime.h       devices, launches and copies; the model replaces this one too
//   counters.h      the counters that the back end keeps, by counter_pool.h; and this one
//   wave.h          the vocabulary below, built from those instructions
//
// Words. A wave is a warp on NVIDIA and a wavefront on AMD. SM also stands for AMD's CU, and smem for LDS. A
// tile is a block's share of a matrix, and a Fragment the accumulators of one mma.
//
// Lanes. A wave of kWave lanes is a grid of kLaneRows rows (8 on NVIDIA, 16 on AMD) by 4 quads.
//
// MMA. mma<T>(acc, x, y) adds X Y^T to a Fragment, where X is 16 x 32 and Y is kLaneRows x 32:
//   x[i]          holds X[lane_row + i * kLaneRows][8 * quad ... 8 * quad + 7]
//   y             holds Y[lane_row][8 * quad ... 8 * quad + 7]
//   acc.v[i][j]   is the product of row lane_row + i * kLaneRows of X and row kLaneColumns * quad + j of Y
// So an operand is one 16-byte load from a row-major matrix, and a lane's results lie in the rows that it
// supplies to X: one mma feeds the next without crossing lanes.
//
// mma<I8> and mma<Fp8> take 16 elements from each Pack, so 64 of K, and an int8 Fragment holds the bits of
// int32 sums. mma_fp8 takes two such steps, which make one block of scales, and on gfx950 is twice as fast.
// mma_fp8_promoted is the same, but may keep only 14 bits of the block's sum, as sm_89's fp8 mma does.
//
// read_x(x, at) and read_y(at) read a step's operands from smem, where at(row, chunk) is the address of 16
// bytes. They may order K in another way than above, so an mma takes both of its operands from them, or
// neither.
//
// fp4. widen_fp4<kUsual>(word, e8m0) gives a word's eight elements times their scale as bf16, in the order
// that in_fp4_order() puts the other operand in. kUsual promises is_usual_scale(e8m0), and is quicker.
//
// Reductions. reduce_group(value, lanes, combine) covers each aligned group of `lanes` lanes, a power of two,
// and reduce_row(value, combine) the four lanes of a row. combine must be commutative; all then get the same
// bits.
//
// Counters in device memory. count_round(counter, period) adds 1 atomically, wraps to 0 at `period`, and
// returns the old value. count_arrival(counter, term) adds, and both releases and acquires for the whole
// device; load_counter acquires.
//
// With kCanStage, stage_chunk() copies 16 bytes to smem past the registers and L1, as does
// stage_shared_chunk() for data that other blocks read too. wait_staged() waits for a thread's copies.
// read_y_transposed(row) reads Y from its transpose, whose row l lane l names. Row 8 * w + 2 * quad + j of
// that is element j of the lane's word w.
//
// kSmemBytes is the shared memory that one block may have on every GPU that the code is compiled for.
//
// Programmatic dependent launch (PDL). A kernel may start before its predecessor in the stream has finished.
// It must call grid_dependency_wait() before it touches global memory. Only prefetch() is allowed earlier,
// and reads of indices that only steer it, or are checked after the wait. Its successor starts only after
// that wait. A captured graph allows more (head_start.h): on the host, has_head_start() says whether the next
// kernel may read a weight earlier, and release_early() lets it start before a short predecessor's wait. Such
// a predecessor takes a Release, and starts with release_successor().
#pragma once

// IWYU pragma: begin_exports
#if defined(TENON_WAVE_MODEL)
#include "wave_model/instructions.h"
#include "wave_model/runtime.h"
#elif defined(__HIP__)
#include "gpu/arch/amd/instructions.h"
#include "gpu/arch/amd/runtime.h"
#else
#include "gpu/arch/cuda/instructions.h"
#include "gpu/arch/cuda/runtime.h"
#endif

#include "gpu/arch/words.h"

#if defined(__HIP__) || defined(TENON_MODEL_AMD)
#include "gpu/arch/amd/wave.h"
#else
#include "gpu/arch/cuda/wave.h"
#endif
// IWYU pragma: end_exports
