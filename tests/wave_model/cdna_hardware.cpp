#include "wave_model/cdna_hardware.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "wave_model/scheduler.h"

namespace tenon::model {
namespace {

constexpr int kRowLanes = 16;
using Row [[gnu::vector_size(16 * sizeof(float))]] = float;

void swap_rows(void* const* operands, int row_of_first, int row_of_second) {
  for (int i = 0; i < kRowLanes; ++i) {
    std::swap((*static_cast<SwapOperands*>(operands[kRowLanes * row_of_first + i]))[0],
              (*static_cast<SwapOperands*>(operands[kRowLanes * row_of_second + i]))[1]);
  }
}

/// D = A B + C. Lane l holds row l % 16 of A and column l % 16 of B, in runs of at most 16 bytes along K:
/// first a run for each of l / 16 = 0 to 3, then their second runs. Its register r holds D[4 (l / 16) + r][l
/// % 16].
template <class Element, int kBytes, class Value>
[[gnu::always_inline]] inline void multiply(void* const* operands, Value value) {
  constexpr int kElements = kBytes / sizeof(Element);
  constexpr int kRun = std::min(kBytes, 16) / sizeof(Element);
  const auto lane = [&](int l) { return static_cast<MatrixOperands*>(operands[l]); };
  float a[4 * kElements][16];
  Row b[4 * kElements];
  for (int l = 0; l < 64; ++l) {
    const auto* of_a = reinterpret_cast<const Element*>(lane(l)->a);
    const auto* of_b = reinterpret_cast<const Element*>(lane(l)->b);
    for (int e = 0; e < kElements; ++e) {
      const int k = e / kRun * 4 * kRun + l / 16 * kRun + e % kRun;
      a[k][l % 16] = value(of_a[e]);
      b[k][l % 16] = value(of_b[e]);
    }
  }
  for (int first_row = 0; first_row < 16; first_row += 4) {
    Row d[4] = {};
    for (int k = 0; k < 4 * kElements; ++k) {
      for (int r = 0; r < 4; ++r) d[r] += a[k][first_row + r] * b[k];
    }
    for (int j = 0; j < 16; ++j) {
      float* const c = lane(first_row / 4 * 16 + j)->c;
      for (int r = 0; r < 4; ++r) {
        if constexpr (std::is_signed_v<Element>) {  // A float holds 64 products of int8 exactly.
          c[r] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(c[r]) + static_cast<int>(d[r][j]));
        } else {
          c[r] += d[r][j];
        }
      }
    }
  }
}

template <int kBytes>
[[gnu::always_inline]] inline void mfma(void* const* operands) {
  const Format format = static_cast<MatrixOperands*>(operands[0])->format;
  if (format == Format::I8) {
    multiply<std::int8_t, kBytes>(operands, [](std::int8_t x) { return static_cast<float>(x); });
    return;
  }
  const auto look_up = [table = values(format)](std::uint32_t bits) { return table[bits]; };
  if (format == Format::Bf16 || format == Format::F16) {
    multiply<std::uint16_t, kBytes>(operands, look_up);
  } else {
    multiply<std::uint8_t, kBytes>(operands, look_up);
  }
}

}  // namespace

int dpp_source(int control, int lane) {
  const int row = lane / kRowLanes * kRowLanes;
  const int place = lane % kRowLanes;
  const int amount = control % 16;
  if (control >= 0 && control <= 0xff) return lane / 4 * 4 + (control >> (lane % 4 * 2)) % 4;  // quad_perm
  if (control > 0x100 && control <= 0x10f) return place + amount < 16 ? lane + amount : -1;    // row_shl
  if (control > 0x110 && control <= 0x11f) return place >= amount ? lane - amount : -1;        // row_shr
  if (control > 0x120 && control <= 0x12f) return row + (place + 16 - amount) % 16;            // row_ror
  if (control >= 0x150 && control <= 0x15f) return row + amount;                               // row_newbcast

  if (control == 0x130) return lane < 63 ? lane + 1 : -1;    // wave_shl
  if (control == 0x134) return (lane + 1) % 64;              // wave_rol
  if (control == 0x138) return lane - 1;                     // wave_shr
  if (control == 0x13c) return (lane + 63) % 64;             // wave_ror
  if (control == 0x140) return row + 15 - place;             // row_mirror
  if (control == 0x141) return lane / 8 * 8 + 7 - lane % 8;  // row_half_mirror
  if (control == 0x142) return row - 1;                      // row_bcast:15
  if (control == 0x143) return lane >= 32 ? 31 : -1;         // row_bcast:31
  fault("DPP control " + std::to_string(control) + " is reserved");
}

void mov_dpp(void* const* operands, int lanes) {
  const auto lane = [&](int l) { return static_cast<DppOperands*>(operands[l]); };
  for (int l = 0; l < lanes; ++l) {
    if (lane(l)->control != lane(0)->control) fault("the lanes of a wave are at different DPP instructions");
    const int source = dpp_source(lane(l)->control, l);
    lane(l)->result = source < 0 ? 0 : lane(source)->value;
  }
}

void permlane16_swap(void* const* operands, int /*lanes*/) {
  swap_rows(operands, 1, 0);
  swap_rows(operands, 3, 2);
}

void permlane32_swap(void* const* operands, int /*lanes*/) {
  swap_rows(operands, 2, 0);
  swap_rows(operands, 3, 1);
}

TENON_WIDEST_VECTORS void mfma_8_bytes(void* const* operands, int /*lanes*/) { mfma<8>(operands); }
TENON_WIDEST_VECTORS void mfma_16_bytes(void* const* operands, int /*lanes*/) { mfma<16>(operands); }
TENON_WIDEST_VECTORS void mfma_32_bytes(void* const* operands, int /*lanes*/) { mfma<32>(operands); }

std::uint32_t perm_b32(std::uint32_t s0, std::uint32_t s1, std::uint32_t selector) {
  const std::uint64_t both = std::uint64_t{s0} << 32 | s1;
  std::uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const std::uint32_t code = selector >> shift & 0xff;
    std::uint32_t byte = code == 12 ? 0 : 0xff;
    if (code < 8) {
      byte = both >> (8 * code) & 0xff;
    } else if (code < 12) {  // The sign of one of the four halves
      byte = (both >> (16 * (code - 8) + 15) & 1) * 0xff;
    }
    result |= byte << shift;
  }
  return result;
}

std::uint32_t f16_toward_zero(float value) {
  const std::uint32_t nearest = encode(Format::F16, value);
  return std::fabs(decode(Format::F16, nearest)) > std::fabs(value) ? nearest - 1 : nearest;
}

std::uint32_t scaled_fp4_as_bf16(std::uint32_t nibble, float scale) {
  static constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const std::uint32_t exponent = std::bit_cast<std::uint32_t>(scale) >> 23 & 0xff;  // Read as E8M0
  if (exponent == 0xff) return encode(Format::Bf16, NAN);
  const float size =
      kMagnitudes[nibble % 8] * (exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23));
  return encode(Format::Bf16, nibble >= 8 ? -size : size);
}

}  // namespace tenon::model
