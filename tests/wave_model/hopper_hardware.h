// mbarrier, TMA, cp.async and wgmma, from the PTX ISA. Each acts as late as the ISA allows: a load leaves NaN
// in its target until no lane can move, and a store or a wgmma reads shared memory only when it is waited
// for.
#pragma once

#include <array>

#include "wave_model/hardware.h"

namespace tenon::model {

/// Eight bytes, like the real one.
struct Mbarrier {
  std::int64_t bytes : 22;
  std::uint64_t pending : 20;
  std::uint64_t arrivals : 20;
  std::uint64_t phase : 1;

  void arrive(int announced_bytes = 0);
  void complete(int landed_bytes);
};

/// For 16-bit elements.
struct TensorMap {
  char* data;
  std::array<std::int64_t, 4> sizes, stride_bytes, box;
  bool swizzled;

  /// Faults on whatever cuTensorMapEncodeTiled refuses.
  void validate() const;
};
using Coordinates = std::array<std::int64_t, 4>;

// Addresses are offsets into a block's dynamic shared memory.
std::uint32_t shared_offset(const void* pointer);
void* shared_pointer(std::uint32_t address, std::size_t bytes, int rank);

void tma_load(std::uint32_t target, const TensorMap& map, Coordinates coord, std::uint32_t barrier, int rank);
void tma_store(std::uint32_t source, const TensorMap& map, Coordinates coord);
void tma_store_wait();

/// cp.async; a null source gives zeros.
void start_copy(std::uint32_t target, const void* source, std::size_t bytes);
void cp_async_commit();
void cp_async_wait(int pending);
void cp_async_arrive(Mbarrier& barrier);
/// fence.proxy.async. A wgmma faults if it reads a copy that landed after its block's last fence.
void fence_proxy_async();

/// A lane's part in wgmma.mma_async.m64nNk16.
struct Wgmma {
  Format format;
  int columns;
  float* d;
  bool accumulate;
  std::uint64_t a, b;
  const std::uint32_t* a_registers;  ///< Replaces `a`
  bool b_transposed;
  bool a_transposed = false;
};
void start_wgmma(const Wgmma& wgmma);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace tenon::model
