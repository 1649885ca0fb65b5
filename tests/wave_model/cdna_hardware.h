// The instructions of gfx942 and gfx950, from AMD's CDNA3 and CDNA4 instruction set guides.
#pragma once

#include <array>

#include "wave_model/hardware.h"

namespace tenon::model {

/// The lane that `lane` reads under a DPP_CTRL field, or -1 if there is none. Faults on a reserved code.
int dpp_source(int control, int lane);

struct DppOperands {
  int control;
  std::uint32_t value, result;
};
/// v_mov_b32 with DPP, every row and bank enabled, and 0 in a lane that has no source.
void mov_dpp(void* const* operands, int lanes);

/// Each lane gives its two registers as a SwapOperands, and they are changed in place.
using SwapOperands = std::array<std::uint32_t, 2>;
void permlane16_swap(void* const* operands, int lanes);
void permlane32_swap(void* const* operands, int lanes);

// The MFMAs with a 16 x 16 result, named by the bytes that a lane gives for each of A and B. They take
// MatrixOperands.

/// 16x16x16 for 16-bit elements, 16x16x32 for 8-bit ones
void mfma_8_bytes(void* const* operands, int lanes);
/// 16x16x32 for 16-bit elements, 16x16x64 for I8
void mfma_16_bytes(void* const* operands, int lanes);
/// v_mfma_f32_16x16x128_f8f6f4 on fp8
void mfma_32_bytes(void* const* operands, int lanes);

/// v_perm_b32
std::uint32_t perm_b32(std::uint32_t s0, std::uint32_t s1, std::uint32_t selector);
/// One half of v_cvt_pkrtz_f16_f32
std::uint32_t f16_toward_zero(float value);
/// One half of v_cvt_scalef32_pk_bf16_fp4
std::uint32_t scaled_fp4_as_bf16(std::uint32_t nibble, float scale);

}  // namespace tenon::model
