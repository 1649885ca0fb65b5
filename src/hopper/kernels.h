// The launchers of src/hopper/, one for each kernel file.
#pragma once

#include "ops/backend.h"

namespace tenon::hopper {

void linear_stream(const ops::LinearProblem& p, const ops::Launch& where);
void linear_tiled(const ops::LinearProblem& p, const ops::Launch& where);
void attention_tiled(const ops::AttentionProblem& p, const ops::Launch& where);
std::size_t attention_tiled_workspace(const ops::AttentionProblem& p);

}  // namespace tenon::hopper
