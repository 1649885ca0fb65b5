// MLA at decode with few heads, where the time is that of reading the cache once. It takes any call.
//
//   out = softmax(scale * q . row) row[:L]      with the options of ops::MlaProblem
//
// It runs the mainloop of stream.h over keys that a block table finds. A block prefetches its first keys to
// L2 before the grid dependency wait.
#include "gpu/mla/stream.h"

namespace tenon::gpu::mla_stream {
namespace {

class TableKeys {
 public:
  static constexpr bool kHoles = false;

  TENON_DEVICE TableKeys(const MlaProblem& problem, const Sequence& s, int begin, int end)
      : problem_(problem),
        s_(s),
        end_(end),
        first_(problem, s, begin + own(), end),
        entry_(LatentKey(problem, s, begin + kPanelKeys + own(), end).entry) {}

  template <class Element>
  TENON_DEVICE const Element* first() const {
    return first_.row<Element>(problem_);
  }
  /// For the step after that of `key`.
  template <class Element>
  TENON_DEVICE const Element* next(int key) {
    const LatentKey found(smaller(key + kPanelKeys + own(), end_ - 1), entry_);
    entry_ = LatentKey(problem_, s_, key + 2 * kPanelKeys + own(), end_).entry;
    return found.row<Element>(problem_);
  }

 private:
  static TENON_DEVICE int own() { return lane() % kPanelKeys; }

  const MlaProblem& problem_;
  const Sequence& s_;
  const int end_;
  const LatentKey first_;
  int entry_;
};

using Params = MlaParams<shape_of>;

template <class Stored, bool kRegular>
__global__ void TENON_LAUNCH_BOUNDS(kThreads, kBlocksPerSm<Stored>) mla_stream_kernel(const Params params) {
  auto& smem = large_smem<Smem<Stored>>();
  const MlaProblem& problem = params.problem;
  const auto guess = [&](const Work& work) {
    if (!kRegular) return;
    LatentKey(problem, work.sequence, work.keys.begin + lane(), work.sequence.keys)
        .prefetch_row<Stored>(problem, wave_index());
  };
  each_work<16, kPanelKeys>(
      problem, params.schedule, params.partials, params.order.block(), BlockTeam<kWaves>{smem.mailbox}, guess,
      [&](const Work& work) {
        SplitAttention<MlaProblem, TableKeys, PlainRows<Stored, kRegular>, kRegular> attention(problem, work,
                                                                                               smem);
        attention.mainloop();
        attention.epilogue(params.partials);
      });
  if (wave_index() == 0) clear_unattended_lse(problem);
}

void launch_mla(const MlaProblem& problem, const ops::Launch& launch) {
  const Params params(problem, launch);
  with_cache_type(problem, [&]<class Stored>(Stored /*tag*/) {
    release_early(launch);
    launch_kernel(problem.regular() ? mla_stream_kernel<Stored, true> : mla_stream_kernel<Stored, false>,
                  {params.schedule.teams, kThreads, sizeof(Smem<Stored>)}, launch, params);
  });
}

/// The unit of MLA's costs is one pass of this kernel over the cache. Only the device knows the lengths, so
/// the others are as measured on an H200 for 8 sequences of 8,192 keys.
double cost(const MlaProblem& problem, const ops::DeviceInfo& /*device*/, const Config& config) {
  return typical_m_blocks(problem, config.block_m);
}

constexpr Config kConfigs[] = {{.block_m = 16, .block_n = kPanelKeys, .splits = ops::kAnySplits}};
const ops::Entry<MlaProblem> kEntry({.name = "gpu.mla_stream",
                                     .configs = kConfigs,
                                     .derive = Params::derive,
                                     .cost = cost,
                                     .scratch = scratch_of<Params>,
                                     .launch = launch_mla});

}  // namespace
}  // namespace tenon::gpu::mla_stream
