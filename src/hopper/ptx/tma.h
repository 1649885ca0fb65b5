// TMA loads and stores: copies of boxes between a strided tensor of 16-bit elements and shared memory.
// Elements outside the tensor read as zero and are not written.
#pragma once

#include <cuda.h>

#include "hopper/ptx/sync.h"

namespace tenon::hopper {

using TensorMap = CUtensorMap;

/// Every map has four axes, the fastest first.
inline TensorMap tensor_map(const void* data, const std::array<Axis, 4>& axes, bool swizzled = true,
                            Fetch fetch = Fetch::Pair) {
  // Found through the runtime, so that the library loads where there is no driver.
  static const auto kEncode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box{};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  for (int i = 0; i < 4; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].size > 1 ? 2 * axes[i].stride : 16;
    box[i] = axes[i].box;
  }
  // Pairs slow rows that do not start on a cache line.
  const auto promotion = fetch == Fetch::Pair && strides[1] % 128 == 0 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                                       : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  TensorMap map;
  const CUresult result =
      kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes.data(), &strides[1],
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
              swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, promotion,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw ops::Error{StatusCode::Unsupported,
                     "TMA cannot describe a tensor's strides (CUDA error " + std::to_string(result) + ")"};
  }
  return map;
}

#define TENON_COORD(c) "r"((c).x), "r"((c).y), "r"((c).z), "r"((c).w)

TENON_DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Brings a box to L2, which like `prefetch` is harmless while another kernel writes it.
TENON_DEVICE void tma_prefetch(const TensorMap& map, Coord coord) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               TENON_COORD(coord));
}

#define TENON_TMA_LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TENON_BOX "r"(smem_address(target)), "l"(&map), TENON_COORD(coord), "r"(barrier.address())

TENON_DEVICE void tma_load(void* target, const TensorMap& map, Coord coord, Mbarrier& barrier,
                           bool read_once = false) {
  if (read_once) {
    asm volatile(TENON_TMA_LOAD ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::TENON_BOX,
                 "l"(evict_first())
                 : "memory");
  } else {
    asm volatile(TENON_TMA_LOAD " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::TENON_BOX : "memory");
  }
}

/// Multicasts to the same place and mbarrier in the cluster's blocks `first` and `first` + 1.
TENON_DEVICE void tma_load_multicast(void* target, const TensorMap& map, Coord coord, Mbarrier& barrier,
                                     int first, bool read_once) {
  const auto both = static_cast<std::uint16_t>(3 << first);
  if (read_once) {
    asm volatile(TENON_TMA_LOAD
                 ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::TENON_BOX,
                 "h"(both), "l"(evict_first())
                 : "memory");
  } else {
    asm volatile(TENON_TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::TENON_BOX,
                 "h"(both)
                 : "memory");
  }
}

#undef TENON_BOX
#undef TENON_TMA_LOAD

TENON_DEVICE void tma_store(const void* source, const TensorMap& map, Coord coord) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      TENON_COORD(coord), "r"(smem_address(source))
      : "memory");
}

/// Waits until this thread's stores have read their source.
TENON_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

#undef TENON_COORD

}  // namespace tenon::hopper
