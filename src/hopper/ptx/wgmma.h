// wgmma. A warpgroup computes 64 x N accumulators over 32 bytes of K, asynchronously. Each warp holds 16 rows
// as N / 8 Fragments, laid out like those of gpu::mma.
#pragma once

#include "hopper/ptx/sync.h"

namespace tenon::hopper {

/// Keeps the compiler from moving uses of the accumulators across this point; it cannot see that wgmma is
/// asynchronous.
template <class T = float, int kFrags>
TENON_DEVICE void fence_operands(Fragment (&d)[kFrags]) {
  TENON_UNROLL
  for (int i = 0; i < 4 * kFrags; ++i) {
    float& sum = d[i / 4].v[i / 2 % 2][i % 2];
    if constexpr (std::is_same_v<T, I8>) {
      asm volatile("" : "+r"(reinterpret_cast<int&>(sum))::"memory");
    } else {
      asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

/// From its halves. Written as arithmetic, a step along K becomes a 64-bit sum, which takes three
/// instructions.
TENON_DEVICE Descriptor descriptor(uint32_t low, uint32_t high) {
  Descriptor joined{};
  asm("mov.b64 %0, {%1, %2};" : "=l"(joined.bits) : "r"(low), "r"(high));
  return joined;
}

// A group of wgmmas lies between wgmma_fence() and wgmma_commit().
TENON_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TENON_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Waits for all but the last kPending groups.
template <int kPending>
TENON_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The instruction names every accumulator: TENON_R<N> lists them in its text, and TENON_D<N> binds them.
#define TENON_R16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TENON_R32 TENON_R16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TENON_R48 TENON_R32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TENON_R64 TENON_R48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TENON_R80 TENON_R64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TENON_R96 TENON_R80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TENON_R104 TENON_R96 ", %48, %49, %50, %51"
#define TENON_R112 TENON_R104 ", %52, %53, %54, %55"
#define TENON_R120 TENON_R112 ", %56, %57, %58, %59"
#define TENON_R128 TENON_R120 ", %60, %61, %62, %63"
#define TENON_R144 TENON_R128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TENON_R160 TENON_R144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TENON_R176 TENON_R160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TENON_R192 TENON_R176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TENON_R208 TENON_R192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TENON_R224 TENON_R208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TENON_R240 TENON_R224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TENON_R256 TENON_R240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define TENON_FLOAT(x) "+f"(x)
#define TENON_INT(x) "+r"(reinterpret_cast<int&>(x))
#define TENON_D8(B, i) B(d[i].v[0][0]), B(d[i].v[0][1]), B(d[i].v[1][0]), B(d[i].v[1][1])
#define TENON_D16(B, i) TENON_D8(B, i), TENON_D8(B, (i) + 1)
#define TENON_D32(B, i) TENON_D16(B, i), TENON_D16(B, (i) + 2)
#define TENON_D64(B, i) TENON_D32(B, i), TENON_D32(B, (i) + 4)
#define TENON_D120(B, i) TENON_D112(B, i), TENON_D8(B, (i) + 14)
#define TENON_D128(B, i) TENON_D64(B, i), TENON_D64(B, (i) + 8)
#define TENON_D48(B, i) TENON_D32(B, i), TENON_D16(B, (i) + 4)
#define TENON_D80(B, i) TENON_D64(B, i), TENON_D16(B, (i) + 8)
#define TENON_D96(B, i) TENON_D64(B, i), TENON_D32(B, (i) + 8)
#define TENON_D104(B, i) TENON_D96(B, i), TENON_D8(B, (i) + 12)
#define TENON_D112(B, i) TENON_D64(B, i), TENON_D48(B, (i) + 8)
#define TENON_D144(B, i) TENON_D128(B, i), TENON_D16(B, (i) + 16)
#define TENON_D160(B, i) TENON_D128(B, i), TENON_D32(B, (i) + 16)
#define TENON_D176(B, i) TENON_D128(B, i), TENON_D48(B, (i) + 16)
#define TENON_D192(B, i) TENON_D128(B, i), TENON_D64(B, (i) + 16)
#define TENON_D208(B, i) TENON_D128(B, i), TENON_D80(B, (i) + 16)
#define TENON_D224(B, i) TENON_D128(B, i), TENON_D96(B, (i) + 16)
#define TENON_D240(B, i) TENON_D128(B, i), TENON_D112(B, (i) + 16)
#define TENON_D256(B, i) TENON_D128(B, i), TENON_D128(B, (i) + 16)

#define TENON_WGMMA_OF(types, bind, n, flag, operands, options, ...)                                       \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag                                                \
               ", 0;\n"                                                                                    \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" TENON_R##n "}, " operands ", add" options \
                                                                            ";\n}"                         \
               : TENON_D##n(bind, 0)                                                                       \
               : "r"(static_cast<int>(accumulate)), __VA_ARGS__)
#define TENON_WGMMA(n, flag, operands, transposes, ...)                                                      \
  if constexpr (8 * kFrags != (n)) {                                                                         \
  } else if constexpr (std::is_same_v<T, Bf16>) {                                                            \
    TENON_WGMMA_OF("k16.f32.bf16.bf16", TENON_FLOAT, n, flag, operands, ", 1, 1, " transposes, __VA_ARGS__); \
  } else if constexpr (std::is_same_v<T, F16>) {                                                             \
    TENON_WGMMA_OF("k16.f32.f16.f16", TENON_FLOAT, n, flag, operands, ", 1, 1, " transposes, __VA_ARGS__);   \
  } else if constexpr (std::is_same_v<T, Fp8>) {                                                             \
    TENON_WGMMA_OF("k32.f32.e4m3.e4m3", TENON_FLOAT, n, flag, operands, ", 1, 1", __VA_ARGS__);              \
  } else {                                                                                                   \
    TENON_WGMMA_OF("k32.s32.s8.s8", TENON_INT, n, flag, operands, "", __VA_ARGS__);                          \
  }

/// d = (d if `accumulate`) + a b^T, with both K-major in smem. For I8, d holds the bits of int32 sums.
template <class T, int kFrags>
TENON_DEVICE void wgmma(Fragment (&d)[kFrags], Descriptor a, Descriptor b, bool accumulate) {
  static_assert((kFrags % 2 == 0 && kFrags <= 32) || kFrags == 13 || kFrags == 15);
  TENON_WGMMA(16, "%8", "%9, %10", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(32, "%16", "%17, %18", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(48, "%24", "%25, %26", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(64, "%32", "%33, %34", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(80, "%40", "%41, %42", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(96, "%48", "%49, %50", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(104, "%52", "%53, %54", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(112, "%56", "%57, %58", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(120, "%60", "%61, %62", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(128, "%64", "%65, %66", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(144, "%72", "%73, %74", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(160, "%80", "%81, %82", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(176, "%88", "%89, %90", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(192, "%96", "%97, %98", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(208, "%104", "%105, %106", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(224, "%112", "%113, %114", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(240, "%120", "%121, %122", "0, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(256, "%128", "%129, %130", "0, 0", "l"(a.bits), "l"(b.bits))
}

#define TENON_INPUTS "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b.bits)

/// The same with a in registers, in the order of `pack_fragments`.
template <class T, int kFrags>
TENON_DEVICE void wgmma(Fragment (&d)[kFrags], const Pack& a, Descriptor b, bool accumulate) {
  static_assert(kFrags == 2 || kFrags == 4 || kFrags == 8 || kFrags == 12 || kFrags == 16);
  TENON_WGMMA(16, "%8", "{%9, %10, %11, %12}, %13", "0", TENON_INPUTS)
  TENON_WGMMA(32, "%16", "{%17, %18, %19, %20}, %21", "0", TENON_INPUTS)
  TENON_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37", "0", TENON_INPUTS)
  TENON_WGMMA(96, "%48", "{%49, %50, %51, %52}, %53", "0", TENON_INPUTS)
  TENON_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69", "0", TENON_INPUTS)
}

// d = (d if `accumulate`) + a b, with b MN-major, as V is in PV.
template <class T, int kFrags>
TENON_DEVICE void wgmma_mn_major(Fragment (&d)[kFrags], Descriptor a, Descriptor b, bool accumulate) {
  static_assert(kFrags == 32);
  TENON_WGMMA(256, "%128", "%129, %130", "0, 1", "l"(a.bits), "l"(b.bits))
}
template <class T, int kFrags>
TENON_DEVICE void wgmma_mn_major(Fragment (&d)[kFrags], const Pack& a, Descriptor b, bool accumulate) {
  static_assert(kFrags == 8 || kFrags == 16 || kFrags == 32);
  TENON_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37", "1", TENON_INPUTS)
  TENON_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69", "1", TENON_INPUTS)
  TENON_WGMMA(256, "%128", "{%129, %130, %131, %132}, %133", "1", TENON_INPUTS)
}
#undef TENON_INPUTS

/// d += a^T b^T, with a MN-major and b K-major, as V and P are in the transposed PV.
template <class T, int kFrags>
TENON_DEVICE void wgmma_transposed_a(Fragment (&d)[kFrags], Descriptor a, Descriptor b) {
  static_assert(kFrags == 2 || kFrags == 4 || kFrags == 8);
  const bool accumulate = true;
  TENON_WGMMA(16, "%8", "%9, %10", "1, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(32, "%16", "%17, %18", "1, 0", "l"(a.bits), "l"(b.bits))
  TENON_WGMMA(64, "%32", "%33, %34", "1, 0", "l"(a.bits), "l"(b.bits))
}

/// Word i of each lane's pack is its share of 8 x 8 matrix i, and lane 8 * i + r names that one's row r.
TENON_DEVICE void stmatrix(Pack* row, const Pack& pack) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(smem_address(row)),
               "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
               : "memory");
}
/// The same, but each matrix is stored transposed.
TENON_DEVICE void stmatrix_transposed(Pack* row, const Pack& pack) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(smem_address(row)),
      "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
      : "memory");
}

using gpu::ptx::ldmatrix;  // The reverse of those two

}  // namespace tenon::hopper
