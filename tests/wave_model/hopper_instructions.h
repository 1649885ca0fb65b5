// Stands in for src/hopper/ptx/{sync,tma,wgmma}.h. Register counts are not modelled, and of fences only the
// one between cp.async and wgmma.
#pragma once

#include "hopper/ptx/types.h"
#include "wave_model/hopper_hardware.h"

namespace tenon::hopper {

inline uint32_t shared_address(const void* pointer) { return model::shared_offset(pointer); }

template <class V>
V& in_block(const V& own, int rank) {
  return *static_cast<V*>(model::shared_pointer(shared_address(&own), sizeof(V), rank));
}

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(model::shared_pointer(0, sizeof(Layout), model::cluster_rank()));
}

template <int kRegisters>
void release_registers() {}
template <int kRegisters>
void claim_registers() {}
using model::fence_async_reads;

inline void named_wait(int id, int threads) { model::arrive_at_barrier(id, threads, true); }
inline void named_arrive(int id, int threads) { model::arrive_at_barrier(id, threads, false); }
inline void cluster_sync() { model::cluster_barrier(); }

inline void cluster_meet() { model::cluster_barrier(); }
inline bool elect() {
  wave_sync();
  return lane() == 0;
}

inline void copy_async(Pack* target, const void* source, bool live = true) {
  model::start_copy(shared_address(target), live ? source : nullptr, sizeof(Pack));
}
template <int kCount, int kTargetStep, int kSourceStep, bool kReadOnce>
void copy_async_run(Pack* target, const void* source) {
  for (int i = 0; i < kCount; ++i)
    copy_async(target + i * kTargetStep / 16, static_cast<const char*>(source) + i * kSourceStep);
}
inline void copy_async(float* target, const float* source) {
  model::start_copy(shared_address(target), source, sizeof(float));
}
using model::commit_copies;
template <int kPending>
void await_copies() {
  model::await_copies(kPending);
}

inline Four load_from_block(const float* pointer, int rank) {
  return in_block(*reinterpret_cast<const Four*>(pointer), rank);
}

class alignas(8) Barrier {
 public:
  void init(int arrivals) {
    if (arrivals < 1 || arrivals >= 1 << 20) model::fault("an mbarrier cannot count so many arrivals");
    state_ = {0, static_cast<std::uint64_t>(arrivals), static_cast<std::uint64_t>(arrivals), 0};
  }
  static void publish_inits() { fence_async_reads(); }
  void arrive() { state_.arrive(); }
  void arrive_after_copies() { model::arrive_after_copies(state_); }
  void arrive_in_block(int rank) { in_block(*this, rank).arrive(); }
  void arrive_expecting(int bytes) { state_.arrive(bytes); }
  bool test(uint32_t parity) const { return state_.phase != parity; }
  void wait(uint32_t parity) {
    model::wait_until([&] { return state_.phase != parity; });
  }

 private:
  model::Mbarrier state_;
};

using model::TensorMap;

inline TensorMap tensor_map(const void* data, const std::array<Axis, 4>& axes, bool swizzled = true) {
  TensorMap map{static_cast<char*>(const_cast<void*>(data)), {}, {}, {}, swizzled};
  for (int i = 0; i < 4; ++i) {
    map.sizes[i] = axes[i].size;
    map.stride_bytes[i] = axes[i].size > 1 ? 2 * axes[i].stride : 0;
    map.box[i] = axes[i].box;
  }
  map.validate();
  return map;
}

inline void prefetch_map(const TensorMap& /*map*/) {}

inline void load_box_to(int rank, void* target, const TensorMap& map, Corner c, Barrier& barrier) {
  model::tma_load(shared_address(target), map, {c.x, c.y, c.z, c.w}, shared_address(&barrier), rank);
}
inline void load_box(void* target, const TensorMap& map, Corner corner, Barrier& barrier,
                     bool /*read_once*/ = false) {
  load_box_to(model::cluster_rank(), target, map, corner, barrier);
}
inline void load_box_to_pair(void* target, const TensorMap& map, Corner corner, Barrier& barrier,
                             bool /*read_once*/) {
  for (const int rank : {0, 1}) load_box_to(rank, target, map, corner, barrier);
}
inline void store_box(const void* source, const TensorMap& map, Corner c) {
  model::tma_store(shared_address(source), map, {c.x, c.y, c.z, c.w});
}
using model::await_stores;

template <class T = float, int kTiles>
void pin(Tile (& /*d*/)[kTiles]) {}
inline void begin_products() { wave_sync(); }
using model::commit_products;
template <int kPending>
void await_products() {
  model::await_products(kPending);
}

template <class T, int kTiles>
void wgmma(Tile (&d)[kTiles], Descriptor a, Descriptor b, bool accumulate, bool down = false) {
  model::start_product(
      {kFormat<T>, 8 * kTiles, reinterpret_cast<float*>(d), accumulate, a.bits, b.bits, nullptr, down});
}
template <class T, int kTiles>
void wgmma(Tile (&d)[kTiles], const Pack& a, Descriptor b, bool accumulate, bool down = false) {
  model::start_product(
      {kFormat<T>, 8 * kTiles, reinterpret_cast<float*>(d), accumulate, 0, b.bits, a.word, down});
}
template <class T, int kTiles, class A>
void wgmma_down(Tile (&d)[kTiles], const A& a, Descriptor b, bool accumulate) {
  wgmma<T>(d, a, b, accumulate, true);
}

inline void store_matrices(Pack* row, const Pack& pack) {
  model::MatrixStore operands{row, pack.word};
  model::execute(model::stmatrix, &operands);
}

}  // namespace tenon::hopper
