// The launchers of src/hopper/, one for each kernel file.
#pragma once

#include "core/backend.h"

namespace tenon::hopper {

void linear_stream(const ops::LinearProblem& p, const ops::Launch& where);
void linear_tiled(const ops::LinearProblem& p, const ops::Launch& where);
void attention_tiled(const ops::AttentionProblem& p, const ops::Launch& where);
std::size_t attention_tiled_workspace(const ops::AttentionProblem& p);
void mla_tiled(const ops::MlaProblem& p, const ops::Launch& where);
std::size_t mla_tiled_workspace(const ops::MlaProblem& p, const ops::DeviceInfo& device);
void moe_tiled(const ops::MoeProblem& p, const ops::Launch& where);
std::size_t moe_tiled_workspace(const ops::MoeProblem& p);

}  // namespace tenon::hopper
