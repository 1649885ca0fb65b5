// The launchers of src/gpu/, one for each kernel file.
#pragma once

#include "core/backend.h"

namespace tenon::gpu {

void norm(const ops::NormProblem& p, const ops::Launch& where);
void activation(const ops::ActivationProblem& p, const ops::Launch& where);
void quantize(const ops::QuantizeProblem& p, const ops::Launch& where);
std::size_t quantize_workspace(const ops::QuantizeProblem& p);
void recode(const ops::RecodeProblem& p, const ops::Launch& where);
void batched_linear(const ops::BatchedLinearProblem& p, const ops::Launch& where);
void rope(const ops::RopeProblem& p, const ops::Launch& where);
void shuffle_weight(const ops::ShuffleProblem& p, const ops::Launch& where);
void linear_stream(const ops::LinearProblem& p, const ops::Launch& where);
void linear_tiled(const ops::LinearProblem& p, const ops::Launch& where);
using LinearLauncher = void(const ops::LinearProblem& p, const ops::Launch& where);
/// Calls `launcher` on aligned operands: those of `p`, or copies.
void linear_realign(LinearLauncher* launcher, ops::LinearProblem p, const ops::Launch& where);
std::size_t linear_realign_workspace(const ops::LinearProblem& p);
void attention_stream(const ops::AttentionProblem& p, const ops::Launch& where);
std::size_t attention_stream_workspace(const ops::AttentionProblem& p, const ops::DeviceInfo& device);
void attention_tiled(const ops::AttentionProblem& p, const ops::Launch& where);
void merge(const ops::MergeProblem& p, const ops::Launch& where);
void mla_prepare(const ops::MlaPrepareProblem& p, const ops::Launch& where);
void merge_parts(const ops::MergePartsProblem& p, const ops::Launch& where);
void route(const ops::RouteProblem& p, const ops::Launch& where);
void sort_experts(const ops::SortProblem& p, const ops::Launch& where);
void mla_stream(const ops::MlaProblem& p, const ops::Launch& where);
void mla_tiled(const ops::MlaProblem& p, const ops::Launch& where);
std::size_t mla_tiled_workspace(const ops::MlaProblem& p, const ops::DeviceInfo& device);
void moe_stream(const ops::MoeProblem& p, const ops::Launch& where);
std::size_t mla_stream_workspace(const ops::MlaProblem& p, const ops::DeviceInfo& device);
std::size_t moe_stream_workspace(const ops::MoeProblem& p);
void moe_tiled(const ops::MoeProblem& p, const ops::Launch& where);
std::size_t moe_tiled_workspace(const ops::MoeProblem& p);

}  // namespace tenon::gpu
