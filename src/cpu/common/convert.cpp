#include "cpu/common/convert.h"

namespace tenon::cpu {

void read_row(float* target, const void* source, DType type, int count) {
  const auto read = [=]<class T>(T) {
    for (int i = 0; i < count; i += kLanes) {
      store(target + i, load(static_cast<const T*>(source) + i, count - i));
    }
  };
  ops::is_fp8(type) ? with_fp8_type(type, read) : with_float_type(type, read);
}

void write_row(void* target, DType type, const float* source, int count, float factor) {
  const auto write = [=]<class T>(T) {
    for (int i = 0; i < count; i += kLanes) {
      store(static_cast<T*>(target) + i, load(source + i) * factor, count - i);
    }
  };
  ops::is_fp8(type) ? with_fp8_type(type, write) : with_float_type(type, write);
}

}  // namespace tenon::cpu
