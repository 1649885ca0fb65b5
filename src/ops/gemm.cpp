#include "tenon/gemm.h"

#include "ops/call.h"

namespace tenon {

Status linear(const LinearArgs& args, const Context& context) {
  using namespace ops;
  return Call::guard("linear", context, [&](Call& call) {
    const Argument x = call.input("x", args.x).type({DType::BF16, DType::F16}).rank(1, Tensor::kMaxRank);
    x.size_in(-1, 0, kMaxLength);
    if (x.row_count() > kMaxLength) x.reject_shape("at most 2^29 rows");
    const Argument weight = call.input("weight", args.weight).type({x.dtype()}).shape({kAny, x.size(-1)});
    const int n = weight.size_in(0, 0, kMaxLength).size(0);
    const auto results = {DType::BF16, DType::F16, DType::F32};
    const Argument bias = call.input("bias", args.bias, kOptional).type(results).shape({n}).dense_rows();
    const Argument out = call.output("out", args.out).type(results).shape_of(x, n);
    require_enum("layout", args.layout, WeightLayout::Shuffled);
    const bool shuffled = args.layout == WeightLayout::Shuffled;
    if (shuffled) {
      weight.contiguous();
      if (n % 16 != 0 || x.size(-1) % 8 != 0) weight.reject_shape("multiples of [16, 8] when shuffled");
    }

    const LinearProblem p{.dtype = x.dtype(),
                          .out_dtype = out.dtype(),
                          .bias_dtype = bias.dtype(),
                          .m = static_cast<int>(x.row_count()),
                          .n = n,
                          .k = x.size(-1),
                          .out = out.flat_rows(),
                          .x = x.flat_rows(),
                          .weight = weight.flat_rows(),
                          .bias = bias.data(),
                          .shuffled = shuffled};
    call.run(p, out.elements() > 0);
  });
}

Status shuffle_weight(const ShuffleWeightArgs& args, const Context& context) {
  using namespace ops;
  return Call::guard("shuffle_weight", context, [&](Call& call) {
    const Argument weight = call.input("weight", args.weight).rank(2, 3);
    weight.type({DType::BF16, DType::F16, DType::F32, DType::E4M3FN, DType::E4M3FNUZ, DType::I8, DType::U8,
                 DType::I32, DType::I64});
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
  });
}

}  // namespace tenon
