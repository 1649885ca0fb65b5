#include "cpu/convert.h"

namespace tenon::cpu {
namespace {

/// e4m3fn has bias 7 and NaN at both signs of 0x7F. e4m3fnuz has bias 8, and NaN in place of -0.
template <DType kType>
struct Fp8 {
  static constexpr bool kFnuz = kType == DType::E4M3FNUZ;
  using Magnitude = SmallFloat<3, kFnuz ? 8 : 7>;

  static void read(float* target, const uint8_t* source, int count) {
    for (int i = 0; i < count; i += kLanes) {
      const Bits code = widen(load_bytes<Bytes>(source + i, count - i));
      const Bits value = as<Bits>(Magnitude::decode(code & 0x7F)) | ((code << 24) & kSignBit);
      const Ints nan = kFnuz ? code == 0x80 : (code & 0x7F) == 0x7F;
      store(target + i, nan ? splat(__builtin_nanf("")) : as<Floats>(value));
    }
  }

  static void write(uint8_t* target, const float* source, int count, float factor) {
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = load(source + i) * factor;
      const Bits magnitude = Magnitude::encode(min(abs(x), splat(ops::fp8_max(kType))));
      Bits code = magnitude | ((as<Bits>(x) & kSignBit) >> 24);
      if constexpr (kFnuz) code = magnitude == 0 ? magnitude : code;
      code = is_nan(x) ? Bits{} + (kFnuz ? 0x80 : 0x7F) : code;
      store_bytes(target + i, __builtin_convertvector(code, Bytes), count - i);
    }
  }
};

}  // namespace

void read_row(float* target, const void* source, DType type, int count) {
  if (type == DType::E4M3FN) {
    Fp8<DType::E4M3FN>::read(target, static_cast<const uint8_t*>(source), count);
  } else if (type == DType::E4M3FNUZ) {
    Fp8<DType::E4M3FNUZ>::read(target, static_cast<const uint8_t*>(source), count);
  } else {
    with_float_type(type, [=]<class T>(T) {
      for (int i = 0; i < count; i += kLanes)
        store(target + i, load(static_cast<const T*>(source) + i, count - i));
    });
  }
}

void write_row(void* target, DType type, const float* source, int count, float factor) {
  if (type == DType::E4M3FN) {
    Fp8<DType::E4M3FN>::write(static_cast<uint8_t*>(target), source, count, factor);
  } else if (type == DType::E4M3FNUZ) {
    Fp8<DType::E4M3FNUZ>::write(static_cast<uint8_t*>(target), source, count, factor);
  } else {
    with_float_type(type, [=]<class T>(T) {
      for (int i = 0; i < count; i += kLanes)
        store(static_cast<T*>(target) + i, load(source + i) * factor, count - i);
    });
  }
}

}  // namespace tenon::cpu
