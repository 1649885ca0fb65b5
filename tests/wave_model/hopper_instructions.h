// Stands in for src/hopper/ptx/{sync,tma,wgmma}.h. Register counts are not modelled, and of fences only the
// one between cp.async and wgmma.
#pragma once

#include <bit>
#include <cstring>

#include "hopper/ptx/types.h"
#include "wave_model/hopper_hardware.h"

namespace tenon::hopper {

inline uint32_t smem_address(const void* pointer) { return model::shared_offset(pointer); }

template <class V>
V& in_block(const V& own, int rank) {
  return *static_cast<V*>(model::shared_pointer(smem_address(&own), sizeof(V), rank));
}

template <class Layout>
Layout& dynamic_smem() {
  return *static_cast<Layout*>(model::shared_pointer(0, sizeof(Layout), model::cluster_rank()));
}

template <int kRegisters>
void setmaxnreg_dec() {}
template <int kRegisters>
void setmaxnreg_inc() {}
using model::fence_proxy_async;

inline void named_barrier_sync(int id, int threads) { model::arrive_at_barrier(id, threads, true); }
inline void named_barrier_arrive(int id, int threads) { model::arrive_at_barrier(id, threads, false); }
inline void cluster_sync() { model::cluster_barrier(); }

inline void cluster_sync_relaxed() { model::cluster_barrier(); }
inline bool elect_one() {
  wave_sync();
  return lane() == 0;
}

inline void discard_line(const void* line) { std::memset(const_cast<void*>(line), 0xff, 128); }

inline uint32_t redux_or(uint32_t value) {
  return reduce_group(value, kWave, [](uint32_t a, uint32_t b) { return a | b; });
}

inline const Pack* lea(const Pack* first, uint32_t chunks) { return first + chunks; }

inline void cp_async(Pack* target, const void* source, bool live = true) {
  model::start_copy(smem_address(target), live ? source : nullptr, sizeof(Pack));
}
template <int kCount, int kTargetStep, int kSourceStep, bool kReadOnce, class Live>
void cp_async_row(Pack* target, const void* source, Live live) {
  for (int i = 0; i < kCount; ++i)
    cp_async(target + i * kTargetStep / 16, static_cast<const char*>(source) + i * kSourceStep, live(i));
}
inline void cp_async(float* target, const float* source) {
  model::start_copy(smem_address(target), source, sizeof(float));
}
using model::cp_async_commit;
template <int kPending>
void cp_async_wait() {
  model::cp_async_wait(kPending);
}

inline void cp_async_wait_all() {
  cp_async_commit();
  cp_async_wait<0>();
}

inline void add_remote(uint32_t& own, uint32_t term, int rank) { in_block(own, rank) += term; }

class alignas(8) Mbarrier {
 public:
  void init(int arrivals) {
    if (arrivals < 1 || arrivals >= 1 << 20) model::fault("an mbarrier cannot count so many arrivals");
    state_ = {0, static_cast<std::uint64_t>(arrivals), static_cast<std::uint64_t>(arrivals), 0};
  }
  static void fence_init() { fence_proxy_async(); }
  void arrive() { state_.arrive(); }
  void cp_async_arrive() { model::cp_async_arrive(state_); }
  void arrive_remote(int rank) { in_block(*this, rank).arrive(); }
  void arrive_expect_tx(int bytes) { state_.arrive(bytes); }
  void store_remote(Four* target, const Four& value, int rank, int index = 0) {
    in_block(target[index], rank) = value;
    in_block(*this, rank).state_.complete(sizeof(Four));
  }
  bool test(uint32_t parity) const { return state_.phase != parity; }
  void wait(uint32_t parity) {
    model::wait_until([&] { return state_.phase != parity; });
  }

 private:
  model::Mbarrier state_;
};

using model::TensorMap;

inline TensorMap tensor_map(const void* data, const std::array<Axis, 4>& axes, bool swizzled = true,
                            Fetch /*fetch*/ = Fetch::Pair) {
  TensorMap map{static_cast<char*>(const_cast<void*>(data)), {}, {}, {}, swizzled};
  for (int i = 0; i < 4; ++i) {
    map.sizes[i] = axes[i].size;
    map.stride_bytes[i] = axes[i].size > 1 ? 2 * axes[i].stride : 0;
    map.box[i] = axes[i].box;
  }
  map.validate();
  return map;
}

inline void prefetch_tensormap(const TensorMap& /*map*/) {}
inline void tma_prefetch(const TensorMap& /*map*/, Coord /*coord*/) {}

inline void tma_load_to(int rank, void* target, const TensorMap& map, Coord c, Mbarrier& barrier) {
  model::tma_load(smem_address(target), map, {c.x, c.y, c.z, c.w}, smem_address(&barrier), rank);
}
inline void tma_load(void* target, const TensorMap& map, Coord coord, Mbarrier& barrier,
                     bool /*read_once*/ = false) {
  tma_load_to(model::cluster_rank(), target, map, coord, barrier);
}
inline void tma_load_multicast(void* target, const TensorMap& map, Coord coord, Mbarrier& barrier, int first,
                               bool /*read_once*/) {
  for (const int rank : {first, first + 1}) tma_load_to(rank, target, map, coord, barrier);
}
inline void tma_store(const void* source, const TensorMap& map, Coord c) {
  model::tma_store(smem_address(source), map, {c.x, c.y, c.z, c.w});
}
using model::tma_store_wait;

template <class T = float, int kFrags>
void fence_operands(Fragment (& /*d*/)[kFrags]) {}
inline Descriptor descriptor(uint32_t low, uint32_t high) { return {std::uint64_t{high} << 32 | low}; }
inline void wgmma_fence() { wave_sync(); }
using model::wgmma_commit;
template <int kPending>
void wgmma_wait() {
  model::wgmma_wait(kPending);
}

template <class T, int kFrags>
void wgmma(Fragment (&d)[kFrags], Descriptor a, Descriptor b, bool accumulate, bool mn_major = false) {
  model::start_wgmma(
      {kFormat<T>, 8 * kFrags, reinterpret_cast<float*>(d), accumulate, a.bits, b.bits, nullptr, mn_major});
}
template <class T, int kFrags>
void wgmma(Fragment (&d)[kFrags], const Pack& a, Descriptor b, bool accumulate, bool mn_major = false) {
  model::start_wgmma(
      {kFormat<T>, 8 * kFrags, reinterpret_cast<float*>(d), accumulate, 0, b.bits, a.word, mn_major});
}
template <class T, int kFrags, class A>
void wgmma_mn_major(Fragment (&d)[kFrags], const A& a, Descriptor b, bool accumulate) {
  wgmma<T>(d, a, b, accumulate, true);
}

template <class T, int kFrags>
void wgmma_transposed_a(Fragment (&d)[kFrags], Descriptor a, Descriptor b) {
  model::start_wgmma(
      {kFormat<T>, 8 * kFrags, reinterpret_cast<float*>(d), true, a.bits, b.bits, nullptr, false, true});
}

inline void stmatrix(Pack* row, Pack pack, bool transposed = false) {
  model::MatrixMove operands{row, pack.word, true, transposed};
  model::execute(model::move_matrices, &operands);
}
inline void stmatrix_transposed(Pack* row, const Pack& pack) { stmatrix(row, pack, true); }
using gpu::ptx::ldmatrix;

}  // namespace tenon::hopper
