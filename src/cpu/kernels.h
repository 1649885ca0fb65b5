// The entry point of each CPU kernel.
#pragma once

#include <cstddef>

#include "ops/activation/problem.h"
#include "ops/attention/problem.h"
#include "ops/gemm/problem.h"
#include "ops/mla/problem.h"
#include "ops/moe/problem.h"
#include "ops/norm/problem.h"
#include "ops/quant/problem.h"
#include "ops/rope/problem.h"

namespace tenon::cpu {

void run_norm(const ops::NormProblem& p);
void run_activation(const ops::ActivationProblem& p);
void run_shuffle(const ops::ShuffleProblem& p);
void run_rope(const ops::RopeProblem& p);
void run_merge(const ops::MergeProblem& p);
void run_quantize(const ops::QuantizeProblem& p);
void run_recode(const ops::RecodeProblem& p);
void run_batched_linear(const ops::BatchedLinearProblem& p);

std::size_t linear_workspace_bytes(const ops::LinearProblem& p);
void run_linear(const ops::LinearProblem& p, void* workspace);

std::size_t attention_workspace_bytes(const ops::AttentionProblem& p);
void run_attention(const ops::AttentionProblem& p, void* workspace);

void run_mla_prepare(const ops::MlaPrepareProblem& p);
void run_merge_parts(const ops::MergePartsProblem& p);
std::size_t mla_workspace_bytes(const ops::MlaProblem& p);
void run_mla(const ops::MlaProblem& p, void* workspace);

void run_route(const ops::RouteProblem& p);
void run_sort(const ops::SortProblem& p);
std::size_t moe_workspace_bytes(const ops::MoeProblem& p);
void run_moe(const ops::MoeProblem& p, void* workspace);

}  // namespace tenon::cpu
