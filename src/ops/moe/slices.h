// The expert layer in slices of tokens, which take turns in one workspace.
//
// Tokens are independent but for a computed scale of MoeScheme::Tensor. That is the largest of the slices'
// own scales, so a pass over them finds it, and later passes take it as given.
#pragma once

#include <cstddef>

#include "ops/moe/problem.h"

namespace tenon::ops {

/// How far a pass takes each slice.
enum class MoeGoal : std::uint8_t { XScale, HScale, Out };

class MoeSlices {
 public:
  /// The fewest equal slices that stay under `ceiling`, or else single tokens. bytes_of(problem) is the
  /// workspace of a problem that runs whole.
  template <class Bytes>
  MoeSlices(const MoeProblem& p, std::size_t ceiling, Bytes bytes_of)
      : p_(p), tokens_(p.choices.tokens), bytes_(bytes_of(p)) {
    const auto bytes_for = [&](int tokens) {
      MoeProblem part = p;
      part.choices.tokens = tokens;
      return bytes_of(part);
    };
    const int all = p.choices.tokens;
    for (auto count = static_cast<int64_t>(bytes_ / ceiling); bytes_ > ceiling && tokens_ > 1; ++count) {
      tokens_ = smaller(static_cast<int>(ceil_div(int64_t{all}, count + 1)), tokens_ - 1);
      bytes_ = sizeof(Carried) + larger(bytes_for(tokens_), bytes_for((all - 1) % tokens_ + 1));
    }
  }

  std::size_t bytes() const { return bytes_; }

  /// The back end's `steps` act in order, on device memory:
  ///   run(slice, workspace, goal)    returns where the scale is, if that is the goal
  ///   count_live(own, all, first)    *own = how many of *all live tokens lie from `first` on
  ///   cover(all, own, starts)        *all = *own if `starts`, and else the larger of the two
  template <class Steps>
  void run(void* workspace, const Steps& steps) const {
    if (tokens_ == p_.choices.tokens) {
      steps.run(p_, workspace, MoeGoal::Out);
      return;
    }
    auto* const carried = static_cast<Carried*>(workspace);
    MoeProblem p = p_;
    const auto pass = [&](MoeGoal goal, float* scale) {
      for (int first = 0; first < p.choices.tokens; first += tokens_) {
        MoeProblem part = slice(p, first);
        if (p.choices.live_tokens != nullptr) {
          steps.count_live(&carried->live_tokens, p.choices.live_tokens, first);
          part.choices.live_tokens = &carried->live_tokens;
        }
        const float* const own = steps.run(part, carried + 1, goal);
        if (scale != nullptr) steps.cover(scale, own, first == 0);
      }
      return scale;
    };
    if (p.scheme == MoeScheme::Tensor) {
      if (p.x_scale.data == nullptr) {
        p.x_scale.data = pass(MoeGoal::XScale, &carried->x_scale);
        p.found_x_scale = true;
      }
      if (p.h_scale == nullptr) {
        p.h_scale = pass(MoeGoal::HScale, &carried->h_scale);
        p.found_h_scale = true;
      }
    }
    pass(MoeGoal::Out, nullptr);
  }

 private:
  /// Comes before the slices' workspace, and keeps that on whole cache lines.
  struct Carried {
    int live_tokens;
    float x_scale, h_scale;
    char padding[244];
  };

  MoeProblem slice(MoeProblem p, int first) const {
    const auto skip = [&](Rows& rows, DType type) {
      rows.data = static_cast<char*>(rows.data) + rows.offset(first) * size_of(type);
    };
    p.choices.tokens = smaller(tokens_, p.choices.tokens - first);
    skip(p.x, p.x_dtype);
    skip(p.out, p.dtype);
    skip(p.choices.ids, DType::I32);
    skip(p.choices.weights, DType::F32);
    p.x_scale.data = p.x_scale.address(first);
    return p;
  }

  const MoeProblem& p_;
  int tokens_;  ///< In each slice but the last
  std::size_t bytes_;
};

}  // namespace tenon::ops
