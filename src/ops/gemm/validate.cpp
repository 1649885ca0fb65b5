#include "tenon/gemm.h"

#include "core/fused.h"
#include "ops/activation/validate.h"
#include "ops/gemm/fused.h"
#include "ops/gemm/validate.h"

namespace tenon {

namespace ops {
namespace {

/// `dtype` is that of the product's operands.
void add_input(const Argument& x, DType dtype, LinearProblem& p) {
  x.size_in(-1, 0, kMaxLength);
  if (x.row_count() > kMaxLength) x.reject_shape("at most 2^29 rows");
  p.dtype = dtype;
  p.chunk = 16 / size_of(p.dtype);
  p.m = static_cast<int>(x.row_count());
  p.k = x.size(-1);
  p.x = x.flat_rows();
}

template <class Args>
void add_output(Call& call, const Argument& x, const Args& args, LinearProblem& p) {
  const Argument bias = call.vector("bias", args.bias, kFloats, p.n);
  p.bias = bias.data();
  p.bias_dtype = bias.dtype();
  const Argument out = call.output("out", args.out).type(kFloats).shape_of(x, p.n);
  p.out = out.flat_rows();
  p.out_dtype = out.dtype();
}

/// All but the scales. `pad` allows a shuffled weight more columns than x.
template <class Args>
LinearProblem linear_problem(Call& call, const Argument& x, DType dtype, const Args& args, bool pad) {
  LinearProblem p;
  add_input(x, dtype, p);
  require_enum("layout", args.layout, WeightLayout::Shuffled);
  p.shuffled = args.layout == WeightLayout::Shuffled;
  const Argument weight = call.input("weight", args.weight).type({p.dtype});
  weight.shape({kAny, pad && p.shuffled ? kAny : p.k}).size_in(1, p.k, kMaxLength);
  p.n = weight.size_in(0, 0, kMaxLength).size(0);
  p.weight_k = weight.size(1);
  p.weight = weight.flat_rows();
  if (p.shuffled && (weight.contiguous().size(0) % 16 != 0 || p.weight_k % p.chunk != 0)) {
    weight.reject_shape("multiples of [16, " + std::to_string(p.chunk) + "] when shuffled");
  }
  add_output(call, x, args, p);
  return p;
}

void add_scales(Call& call, const ScaledLinearArgs& args, LinearProblem& p) {
  const Argument x = call.input("x_scale", args.x_scale).type({DType::F32});
  const Argument weight = call.input("weight_scale", args.weight_scale).type({DType::F32});
  const auto is = [](const Argument& scale, int rows, int columns) {
    return scale.tensor().rank == 2 && scale.size(0) == rows && scale.size(1) == columns;
  };
  const auto text = [](int rows, int columns) {
    return "[" + std::to_string(rows) + ", " + std::to_string(columns) + "]";
  };
  const int blocks = ceil_div(p.k, kScaleBlock);
  const int row_blocks = ceil_div(p.n, kScaleBlock);
  const bool x_blocks = is_fp8(p.dtype) && is(x, p.m, blocks);
  const bool x_plain = x.elements() == 1 || is(x, p.m, 1);
  const bool weight_plain = weight.elements() == 1 || is(weight, p.n, 1);
  p.block_scales = !(x_plain && weight_plain);
  if (!x_plain && !x_blocks) {
    x.reject_shape("one element or " + text(p.m, 1) +
                   (is_fp8(p.dtype) ? ", or " + text(p.m, blocks) + " for blocks" : ""));
  }
  if (p.block_scales && !(x_blocks && is(weight, row_blocks, blocks))) {
    weight.reject_shape((x_plain ? "one element or " + text(p.n, 1) : text(row_blocks, blocks)) +
                        " to go with x_scale");
  }
  const auto view = [](const Argument& scale) -> OperandScales {
    if (scale.elements() == 1) return {scale.data<float>(), 0, 0};
    return {scale.data<float>(), scale.stride(0), scale.stride(1)};
  };
  p.x_scale = view(x);
  p.weight_scale = view(weight);
}

Strided3 strided(const Argument& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

}  // namespace
}  // namespace ops

TENON_DEFINE(linear, LinearArgs) {
  const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).rank(1, Tensor::kMaxRank);
  const LinearProblem p = linear_problem(call, x, x.dtype(), args, false);
  call.run(p, p.m > 0 && p.n > 0);
}

TENON_DEFINE(scaled_linear, ScaledLinearArgs) {
  const Argument x =
      call.input("x", args.x).type({DType::I8, DType::E4M3FN, DType::E4M3FNUZ}).shape({kAny, kAny});
  call.require_native_fp8(x);
  if (x.dtype() == DType::I8) x.size_in(1, 0, kMaxInt8Row);
  LinearProblem p = linear_problem(call, x, x.dtype(), args, true);
  add_scales(call, args, p);
  call.run(p, p.m > 0 && p.n > 0);
}

TENON_DEFINE(gated_linear, GatedLinearArgs) {
  const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).rank(1, Tensor::kMaxRank);
  GatedLinearProblem p;
  add_input(x, x.dtype(), p);
  const Argument weight = call.input("weight", args.weight).type({p.dtype}).shape({kAny, p.k});
  p.n = weight.size_in(0, 0, kMaxLength).size(0);
  if (p.n % 2 != 0) weight.reject_shape("an even number of rows: a gate half and an up half");
  p.weight_k = p.k;
  p.weight = weight.flat_rows();
  const Argument bias = call.vector("bias", args.bias, kFloats, p.n);
  p.bias = bias.data();
  p.bias_dtype = bias.dtype();
  p.activation = activation_function(args.activation, args.limit, args.beta, args.linear_beta);
  p.out = call.output("out", args.out).type({p.dtype}).shape_of(x, p.n / 2).flat_rows();
  p.out_dtype = p.dtype;
  FusedCall(call, p, ProductThenActivation{p}).run(p.m > 0 && p.n > 0);
}

TENON_DEFINE(quantizing_linear, QuantizingLinearArgs) {
  const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).shape({kAny, kAny});
  const Argument weight =
      Argument("weight", args.weight).well_formed().type({DType::E4M3FN, DType::E4M3FNUZ});
  QuantizingLinearProblem p{linear_problem(call, x, weight.dtype(), args, true), x.dtype()};
  call.require_native_fp8(weight);
  const Argument scale = call.input("weight_scale", args.weight_scale).type({DType::F32});
  scale.shape({ceil_div(p.n, kScaleBlock), ceil_div(p.k, kScaleBlock)});
  p.weight_scale = {scale.data<float>(), scale.stride(0), scale.stride(1)};
  p.block_scales = true;
  FusedCall(call, p, QuantizeThenProduct{p}).run(p.m > 0 && p.n > 0);
}

TENON_DEFINE(packed_linear, PackedLinearArgs) {
  const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).rank(1, Tensor::kMaxRank);
  PackedLinearProblem p;
  add_input(x, x.dtype(), p);
  p.packed = packed_matrices(call, args.weight, TENON_PACKED_NAMES("weight"), p.dtype);
  if (p.k != args.weight.k)
    x.reject_shape("a last size of " + std::to_string(args.weight.k) + ", the weight's K");
  p.n = args.weight.n;
  add_output(call, x, args, p);
  call.run(p, p.m > 0);
}

TENON_DEFINE(batched_linear, BatchedLinearArgs) {
  const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).shape({kAny, kAny, kAny});
  const Argument weight =
      call.input("weight", args.weight).type({DType::E4M3FN, DType::E4M3FNUZ, DType::E2M1X2, x.dtype()});
  call.require_native_fp8(weight);
  const bool fp4 = weight.dtype() == DType::E2M1X2;
  BatchedLinearProblem p;
  p.dtype = x.dtype();
  p.weight_dtype = weight.dtype();
  p.batch = x.size(0);
  p.m = x.size_in(1, 0, kMaxLength).size(1);
  p.k = x.size_in(2, 0, kMaxLength).size(2);
  if (fp4 && p.k % 2 != 0) x.reject_shape("an even last size for an fp4 weight");
  p.n = weight.shape({p.batch, kAny, fp4 ? p.k / 2 : p.k}).size_in(1, 0, kMaxLength).size(1);
  p.x = strided(x);
  p.weight = strided(weight);
  p.group = args.group != 0 ? args.group : fp4 ? 32 : 128;
  if (p.group < 0 || p.group > kMaxLength || p.group % 32 != 0 || (fp4 && p.group != 32)) {
    reject("group", "is " + std::to_string(p.group), fp4 ? "32 for fp4" : "a multiple of 32");
  }

  if (p.weight_dtype == p.dtype) {
    if (args.weight_scale) reject("weight_scale", "is given", "none for a 16-bit weight");
    if (args.group != 0) reject("group", "is " + std::to_string(args.group), "0 for a 16-bit weight");
  } else {
    const Argument scale = call.input("weight_scale", args.weight_scale);
    p.weight_scale =
        fp4 ? strided(scale.type({DType::E8M0, DType::U8}).shape({p.batch, p.n, ceil_div(p.k, 32)}))
            : Strided3{scale.one_float().data()};
  }
  const Argument bias = call.input("bias", args.bias, kOptional).type(kFloats).shape({p.batch, p.n});
  p.bias = {bias.data(), bias.stride(0), 0, bias.stride(1)};
  p.bias_dtype = bias.dtype();
  p.out_scale = call.input("out_scale", args.out_scale, kOptional).one_float().data<float>();
  const Argument out = call.output("out", args.out).type(kFloats).shape_of(x, p.n);
  p.out = out.rows();
  p.out_dtype = out.dtype();
  call.run(p, out.elements() > 0);
}

TENON_DEFINE(shuffle_weight, ShuffleWeightArgs) {
  const Argument weight = call.input("weight", args.weight).rank(2, 3);
  weight.type({DType::BF16, DType::F16, DType::F32, DType::E4M3FN, DType::E4M3FNUZ, DType::I8, DType::U8,
               DType::I32, DType::I64, DType::E2M1X2});
  const Argument out = call.output("out", args.out).type({weight.dtype()}).shape_of(weight).contiguous();
  require_at_least("block_rows", args.block_rows, 1);
  if (args.chunk_bytes <= 0 || args.chunk_bytes % 16 != 0) {
    reject("chunk_bytes", "is " + std::to_string(args.chunk_bytes), "a positive multiple of 16");
  }
  const int bytes = size_of(weight.dtype());
  const int64_t row_multiple = int64_t{args.block_rows} * (args.interleave_halves ? 2 : 1);
  const int chunk = args.chunk_bytes / bytes;
  if (weight.size(-2) % row_multiple != 0 || weight.size(-1) % chunk != 0) {
    weight.reject_shape("N and K to be multiples of " + std::to_string(row_multiple) + " and " +
                        std::to_string(chunk));
  }

  const Rows rows = weight.rows();
  const ShuffleProblem p{.out = out.data(),
                         .weight = {rows.data, rows.outer_stride * bytes, rows.inner_stride * bytes},
                         .matrices = args.weight.rank == 3 ? weight.size(0) : 1,
                         .rows = weight.size(-2),
                         .row_chunks = weight.size(-1) / chunk,
                         .block_rows = args.block_rows,
                         .chunk_bytes = args.chunk_bytes,
                         .interleave_halves = args.interleave_halves};
  call.run(p, out.elements() > 0);
}

}  // namespace tenon
