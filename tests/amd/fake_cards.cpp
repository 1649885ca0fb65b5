// src/gpu/arch/amd/runtime.h on made-up cards. Prints what it makes of each, for test_runtime.py.
//
//   fake_cards BUILT_TARGETS [ARCHITECTURE UNITS]...
#include <cstdio>
#include <iostream>
#include <span>
#include <string>

namespace {
std::span<char*> arguments;
}

#define __HIP_PLATFORM_AMD__  // NOLINT(bugprone-reserved-identifier, readability-identifier-naming)
#define TENON_HIP_TARGETS arguments[1]
#include "gpu/arch/amd/runtime.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): HIP's own
hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(arguments.size() - 2) / 2;
  return *count > 0 ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  std::snprintf(properties->name, sizeof properties->name, "card %d", index);
  std::snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s", arguments[2 + 2 * index]);
  properties->multiProcessorCount = std::stoi(arguments[3 + 2 * index]);
  return hipSuccess;
}

hipError_t hipGetDevice(int* index) {
  *index = 0;
  return hipSuccess;
}
hipError_t hipSetDevice(int /*index*/) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t /*status*/) { return "an error"; }
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

int main(int count, char** words) try {
  arguments = std::span(words, count);
  int index = 0;
  for (const tenon::ops::DeviceInfo& device : tenon::gpu::query_devices()) {
    try {
      const tenon::gpu::DeviceScope scope(index++);
      std::cout << device.sms << " units, " << device.dies << " dies, " << device.shared_bytes / 1024
                << " KiB, " << (device.fp8 == tenon::DType::E4M3FNUZ ? "fnuz" : "ocp") << '\n';
    } catch (const tenon::ops::Error& error) {
      std::cout << "refused: " << error.message << '\n';
    }
  }
} catch (const tenon::ops::Error& error) {
  std::cout << "no back end: " << error.message << '\n';
}
