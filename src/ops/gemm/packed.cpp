#include <bit>

#include "ops/gemm/validate.h"

namespace tenon::ops {
namespace {

constexpr int kWholeRowShift = 30;
/// Of N and K, so that 32 bits count the bytes of a strip, and the strips of all experts.
constexpr int kMostSize = 1 << 24;

int group_shift(const PackedWeight& weight, const char* name) {
  const auto group = static_cast<unsigned>(weight.group);
  if (weight.format == WeightFormat::Fp4) {
    if (group != 16 && group != 32) reject(name, "is " + std::to_string(weight.group), "16 or 32 for fp4");
  } else if (group != 0 && (!std::has_single_bit(group) || group < kRunColumns || group > 1024)) {
    reject(name, "is " + std::to_string(weight.group),
           "a power of two from 32 to 1024, or 0 for the whole row");
  }
  return group == 0 ? kWholeRowShift : std::countr_zero(group);
}

}  // namespace

PackedMatrices packed_matrices(Call& call, const PackedWeight& weight, const PackedNames& names, DType dtype,
                               std::optional<int> experts) {
  require_enum(names.format, weight.format, WeightFormat::Fp8);
  require_between(names.n, weight.n, 1, kMostSize);
  require_between(names.k, weight.k, 1, kMostSize);
  const int columns = ceil_div(weight.k, kRunColumns) * kRunColumns;
  PackedMatrices w;
  w.format = weight.format;
  w.n = weight.n;
  w.chunks = columns / (128 / code_bits(w.format));
  w.group_shift = group_shift(weight, names.group);
  w.groups = ((columns - 1) >> w.group_shift) + 1;

  const auto in_strips = [&](const Argument& tensor, int count, int width) {
    experts ? tensor.shape({*experts, w.strips(), count, width}) : tensor.shape({w.strips(), count, width});
    if (!is_aligned(tensor.contiguous().data(), 16))
      reject(tensor.name(), "has a misaligned pointer", "a multiple of 16 bytes");
    return tensor.data<std::uint8_t>();
  };
  const Argument codes = call.input(names.codes, weight.codes);
  w.format == WeightFormat::Fp8 ? codes.type({DType::E4M3FN, DType::E4M3FNUZ}) : codes.type({DType::U8});
  call.require_native_fp8(codes);
  w.code_dtype = codes.dtype();
  w.codes = in_strips(codes, w.chunks, 16 * kStripRows);

  if (weight.group == 0 && weight.scales)
    reject(names.scales, "is given", "none if the group is the whole row");
  const Argument scales = call.input(names.scales, weight.scales, weight.group == 0 ? kOptional : kRequired);
  w.scales =
      in_strips(scales.type({w.format == WeightFormat::Fp4 ? DType::U8 : dtype}), w.groups, kStripRows);

  if (!is_integer(w.format) && weight.zeros) reject(names.zeros, "is given", "them only for int4 or int8");
  w.zeros =
      in_strips(call.input(names.zeros, weight.zeros, kOptional).type({DType::U8}), w.groups, kStripRows);

  const Argument row_scales = call.input(names.row_scales, weight.row_scales, kOptional).type({DType::F32});
  experts ? row_scales.shape({*experts, w.n}) : row_scales.shape({w.n});
  w.row_scales = row_scales.contiguous().data<float>();
  return w;
}

}  // namespace tenon::ops
