#include "tenon/routing.h"

#include <algorithm>
#include <climits>

#include "ops/routing/validate.h"

namespace tenon {
namespace ops {

Choices read_choices(Call& call, const Argument& ids, const Tensor& weights, int local_experts,
                     const Argument& expert_mask, const Tensor& live_tokens) {
  ids.type({DType::I32}).shape({kAny, kAny}).size_in(0, 0, (1 << kTokenBits) - 1).size_in(1, 1, kMaxTopK);
  expert_mask.type({DType::I32}).shape({kAny}).size_in(0, 1, kMaxExperts).dense_rows();
  const Argument live = call.input("live_tokens", live_tokens, kOptional).one_int();
  const Choices choices{
      .tokens = ids.size(0),
      .top_k = ids.size(1),
      .experts = expert_mask ? expert_mask.size(0) : local_experts,
      .local_experts = local_experts,
      .ids = ids.flat_rows(),
      .weights = call.input("weights", weights).type({DType::F32}).shape_of(ids).flat_rows(),
      .expert_mask = expert_mask.data<int>(),
      .live_tokens = live.data<int>()};
  if (!call.checks_indices()) return choices;

  const int64_t rows =
      live ? clamped<int64_t>(call.read_indices(live)[0], 0, choices.tokens) : choices.tokens;
  const std::vector<int64_t> values = call.read_indices(ids);
  for (int64_t i = 0; i < rows * choices.top_k; ++i)
    require_index(ids, i, values[i], -1, choices.experts - 1);
  const int64_t kept =
      std::ranges::count_if(call.read_indices(expert_mask), [](int64_t x) { return x != 0; });
  if (kept > local_experts) {
    reject("expert_mask", "keeps " + std::to_string(kept) + " experts",
           "at most " + std::to_string(local_experts));
  }
  return choices;
}

}  // namespace ops

TENON_DEFINE(route, RouteArgs) {
  const Argument logits = call.input("logits", args.logits).type(kFloats).shape({kAny, kAny});
  require_between("shared", args.shared, 0, kMaxTopK);
  logits.size_in(0, 0, (1 << kTokenBits) - 1).size_in(1, args.shared + 1, args.shared + kMaxExperts);
  RouteProblem p;
  p.dtype = logits.dtype();
  p.logits = logits.flat_rows();
  p.tokens = logits.size(0);
  p.shared = args.shared;
  p.experts = logits.size(1) - p.shared;
  if (args.groups < 1 || p.experts % args.groups != 0) {
    reject("groups", "is " + std::to_string(args.groups),
           "a divisor of the " + std::to_string(p.experts) + " experts");
  }
  require_between("kept_groups", args.kept_groups, 1, args.groups);
  p.groups = args.groups;
  p.kept_groups = args.kept_groups;
  require_enum("scoring", args.scoring, Scoring::Sigmoid);
  require_finite("scale", args.scale);
  p.softmax = args.scoring == Scoring::Softmax;
  p.renormalize = args.renormalize;
  p.scale = args.scale;
  const Argument bias = call.vector("bias", args.bias, kFloats, p.experts);
  p.bias = bias.data();
  p.bias_dtype = bias.dtype();
  p.padding = call.vector("padding", args.padding, {DType::U8}, p.tokens).data<std::uint8_t>();

  const Argument ids = call.output("ids", args.ids).type({DType::I32}).shape({p.tokens, kAny});
  p.ids = ids.size_in(1, 1, smaller(kMaxTopK, p.experts / p.groups * p.kept_groups)).flat_rows();
  p.top_k = ids.size(1);
  p.weights =
      call.output("weights", args.weights).type({DType::F32}).shape_of(ids, p.top_k + p.shared).flat_rows();
  p.source_rows =
      call.output("source_rows", args.source_rows, kOptional).type({DType::I32}).shape_of(ids).flat_rows();
  call.run(p, p.tokens > 0);
}

TENON_DEFINE(sort_experts, SortExpertsArgs) {
  const Argument ids = call.input("ids", args.ids);
  require_between("experts", args.experts, 1, kMaxExperts);
  require_between("block", args.block, 1, 1 << 16);
  const Argument mask = call.input("expert_mask", args.expert_mask, kOptional).shape({args.experts});
  SortProblem p{read_choices(call, ids, args.weights, args.experts, mask, args.live_tokens), args.block};
  const auto list = [&](const char* name, const Tensor& tensor, DType type, int64_t least) {
    return call.output(name, tensor).type({type}).shape({kAny}).size_in(0, least, INT_MAX).dense_rows();
  };
  const int64_t longest = p.choices.padded_pairs(p.block);
  p.pairs = list("pairs", args.pairs, DType::I32, longest).data<int>();
  p.pair_weights = list("pair_weights", args.pair_weights, DType::F32, longest).data<float>();
  p.block_experts = list("block_experts", args.block_experts, DType::I32, longest / p.block).data<int>();
  p.totals = list("totals", args.totals, DType::I32, 0).shape({2}).data<int>();
  call.run(p, true);
}

}  // namespace tenon
