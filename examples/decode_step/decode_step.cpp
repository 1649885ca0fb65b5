// One decode step of a Llama layer with random weights, on the CPU, with no Python or PyTorch.
//
// It prefills a prompt into a paged cache and decodes the next token. To check the result, it prefills all
// the tokens at once, which must give the same last row. On a GPU the calls are the same: the tensors and the
// workspace are then in device memory, and the Context names a stream.
#include <tenon/tenon.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

using tenon::DType;
using tenon::Tensor;
using Bf16 = std::uint16_t;
using Shape = std::initializer_list<std::int64_t>;

constexpr int kHeads = 8, kKvHeads = 2, kHeadSize = 64, kHidden = kHeads * kHeadSize, kMlp = 1024;
constexpr int kAllHeads = kHeads + 2 * kKvHeads;
constexpr int kPage = 16, kPages = 3, kPrompt = 40;

Bf16 to_bf16(float x) { return std::bit_cast<std::uint32_t>(x) >> 16; }
float to_float(Bf16 x) { return std::bit_cast<float>(std::uint32_t{x} << 16); }

/// Tenon's tensors are views. This owns the memory behind them.
class Memory {  // NOLINT(bugprone-random-generator-seed): every run is to be the same.
 public:
  template <class T>
  Tensor hold(std::vector<T> values, DType dtype, Shape shape) {
    const auto owned = std::make_shared<std::vector<T>>(std::move(values));
    blocks_.push_back(owned);
    return Tensor::contiguous(owned->data(), dtype, shape);
  }

  Tensor zeros(Shape shape) { return hold(std::vector<Bf16>(count(shape)), DType::BF16, shape); }

  Tensor random(Shape shape, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<Bf16> values(count(shape));
    for (Bf16& value : values) value = to_bf16(normal(generator_));
    return hold(std::move(values), DType::BF16, shape);
  }

 private:
  static std::int64_t count(Shape shape) {
    return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
  }

  std::vector<std::shared_ptr<void>> blocks_;
  std::mt19937 generator_;
};

/// `count` entries along `dim`, from `first` on. Operators read such views in place.
Tensor slice(Tensor tensor, int dim, std::int64_t first, std::int64_t count) {
  tensor.data = static_cast<char*>(tensor.data) + first * tensor.stride(dim) * tenon::size_of(tensor.dtype);
  tensor.shape[dim] = count;
  return tensor;
}

/// Asks the operator how much workspace it needs, then runs it. An engine would keep one workspace for all.
template <class Args>
void run(tenon::Status (*op)(const Args&, const tenon::Context&), const Args& args) {
  struct alignas(64) Line {
    char bytes[64];
  };
  tenon::Plan plan;
  tenon::Status status = op(args, {.plan = &plan, .plan_only = true});
  if (status.ok()) {
    std::vector<Line> workspace((plan.workspace_bytes + sizeof(Line) - 1) / sizeof(Line));
    status = op(args, {.workspace = workspace.data(), .workspace_bytes = plan.workspace_bytes});
  }
  if (!status.ok()) throw std::runtime_error(status.message);
}

class Layer {
 public:
  Layer() {
    std::vector<float> cos, sin;
    for (int position = 0; position < kPages * kPage; ++position) {
      for (int pair = 0; pair < kHeadSize / 2; ++pair) {
        const float angle = position * std::pow(1e4F, -2.0F * pair / kHeadSize);
        cos.push_back(std::cos(angle));
        sin.push_back(std::sin(angle));
      }
    }
    cos_ = memory_.hold(std::move(cos), DType::F32, {kPages * kPage, kHeadSize / 2});
    sin_ = memory_.hold(std::move(sin), DType::F32, {kPages * kPage, kHeadSize / 2});
  }

  /// What the layer's MLP gives for x [tokens, kHidden], whose first token follows `cached` earlier ones.
  Tensor forward(const Tensor& x, int cached, Memory& step) const {
    const std::int64_t tokens = x.size(0);
    std::vector<std::int64_t> places(tokens);
    std::iota(places.begin(), places.end(), cached);
    // One sequence has the pages in order, so a token's slot in the cache is also its position.
    const Tensor positions = step.hold(std::move(places), DType::I64, {tokens});
    const Tensor block_table = step.hold<int>({0, 1, 2}, DType::I32, {1, kPages});
    const Tensor kv_lens = step.hold<int>({cached + static_cast<int>(tokens)}, DType::I32, {1});

    const Tensor h = step.zeros({tokens, kHidden});
    const Tensor qkv = step.zeros({tokens, kAllHeads * kHeadSize});
    run(tenon::rms_norm, {.out = h, .x = x});
    run(tenon::linear, {.out = qkv, .x = h, .weight = qkv_});

    const Tensor heads = Tensor::contiguous(qkv.data, DType::BF16, {tokens, kAllHeads, kHeadSize});
    const Tensor q = step.zeros({tokens, kHeads, kHeadSize});
    const Tensor attended = step.zeros({tokens, kHeads, kHeadSize});
    run(tenon::rope_and_cache, {.q_out = q,
                                .q = slice(heads, 1, 0, kHeads),
                                .k = slice(heads, 1, kHeads, kKvHeads),
                                .v = slice(heads, 1, kHeads + kKvHeads, kKvHeads),
                                .rotation = {.positions = positions, .cos = cos_, .sin = sin_},
                                .cache = cache_,
                                .slots = positions});
    run(tenon::attention, {.out = attended,
                           .q = q,
                           .kv = cache_,
                           .block_table = block_table,
                           .kv_lens = kv_lens,
                           .causal = true});
    const Tensor joined = Tensor::contiguous(attended.data, DType::BF16, {tokens, kHidden});
    run(tenon::linear, {.out = h, .x = joined, .weight = output_});

    const Tensor residual = step.zeros({tokens, kHidden});
    const Tensor gate_up = step.zeros({tokens, 2 * kMlp});
    const Tensor activated = step.zeros({tokens, kMlp});
    run(tenon::rms_norm, {.out = h, .x = h, .residual = x, .residual_out = residual});
    run(tenon::linear, {.out = gate_up, .x = h, .weight = gate_up_});
    run(tenon::gated_activation, {.out = activated, .x = gate_up});
    run(tenon::linear, {.out = h, .x = activated, .weight = down_});
    return h;  // The next layer's first norm would add `residual` to it.
  }

 private:
  Memory memory_;
  Tensor qkv_ = memory_.random({kAllHeads * kHeadSize, kHidden}, 0.05F);
  Tensor output_ = memory_.random({kHidden, kHidden}, 0.05F);
  Tensor gate_up_ = memory_.random({2 * kMlp, kHidden}, 0.05F);
  Tensor down_ = memory_.random({kHidden, kMlp}, 0.05F);
  Tensor cos_, sin_;
  tenon::KvCache cache_{.k = memory_.zeros({kPages, kPage, kKvHeads, kHeadSize}),
                        .v = memory_.zeros({kPages, kPage, kKvHeads, kHeadSize})};
};

double relative_error(const Tensor& row, const Tensor& expected) {
  double error = 0, size = 0;
  for (int i = 0; i < kHidden; ++i) {
    const float value = to_float(static_cast<const Bf16*>(expected.data)[i]);
    error += std::pow(to_float(static_cast<const Bf16*>(row.data)[i]) - value, 2);
    size += value * value;
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() try {
  Memory memory;
  const Tensor x = memory.random({kPrompt + 1, kHidden}, 1);

  const Layer layer;
  layer.forward(slice(x, 0, 0, kPrompt), 0, memory);
  const Tensor decoded = layer.forward(slice(x, 0, kPrompt, 1), kPrompt, memory);

  const Tensor prefilled = Layer().forward(x, 0, memory);
  const double error = relative_error(decoded, slice(prefilled, 0, kPrompt, 1));
  std::printf("The decoded token is within %.1e of the prefilled one.\n", error);
  return error < 2e-2 ? 0 : 1;  // A few roundings to bf16
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
