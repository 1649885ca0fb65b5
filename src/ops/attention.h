// The validation that MLA shares with attention.
#pragma once

#include "ops/call.h"

namespace tenon::ops {

Lse lse_view(const Argument& lse, int heads, int tokens);
/// Requires the type `own`, or the device's fp8.
Argument own_type_or_fp8(const Call& call, const Argument& tensor, DType own);
/// Requires [tokens, heads, D].
void require_queries(const Argument& q, int max_head_size);
/// An optional int32 tensor with dense rows.
Argument index_tensor(Call& call, const char* name, const Tensor& tensor, int rank);
/// Deals the tokens of q to the problem's sequences.
void add_queries(const Argument& q, const Argument& cu_seqlens_q, int max_query_len, AttentionProblem& p);
/// Debug mode: reads a running sum, and reports an entry that falls or passes `limit`.
std::vector<int64_t> read_running_sum(const Call& call, const Argument& sums, int64_t limit);

}  // namespace tenon::ops
