#include "wave_model/hopper_hardware.h"

#include <cstring>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "wave_model/scheduler.h"

namespace tenon::model {
namespace {

/// A block's time, which counts its fences, and for each 16 bytes the first time at which wgmma may read
/// them.
struct Fences {
  std::int64_t now = 0;
  std::vector<std::int64_t> readable = std::vector<std::int64_t>(std::size_t{1} << 14);
};

Fences& fences(int rank) {
  static std::array<Fences, kMaxCluster> blocks;
  return blocks[rank];
}

struct Copy {
  int rank;
  std::uint32_t target;
  const void* source;
  std::size_t bytes;
};

void land(const std::vector<Copy>& copies) {
  for (const auto [rank, address, source, bytes] : copies) {
    void* const target = shared_pointer(address, bytes, rank);
    source != nullptr ? std::memcpy(target, source, bytes) : std::memset(target, 0, bytes);
    fences(rank).readable[address / 16] = fences(rank).now + 1;
  }
}

struct Started {
  Wgmma wgmma;
  std::int64_t time;
};

/// What a thread has started and not yet waited for.
struct InFlight {
  std::deque<std::function<void()>> stores;
  std::vector<Copy> open_copies;
  std::deque<std::vector<Copy>> copy_groups;
  std::vector<Started> open_group;
  std::deque<std::vector<Started>> groups;
};

InFlight& in_flight() {
  static std::unique_ptr<InFlight> threads[kMaxCluster][kMaxThreads];
  auto& own = threads[cluster_rank()][threadIdx.x];
  if (!own) own = std::make_unique<InFlight>();
  return *own;
}

/// The 128-byte swizzle acts on addresses: bits 7 to 9 flip bits 4 to 6.
std::uint32_t swizzle(std::uint32_t address) { return address ^ (address >> 3 & 0x70); }

std::int64_t box_bytes(const TensorMap& map) { return 2 * map.box[0] * map.box[1] * map.box[2] * map.box[3]; }

/// Calls visit(shared, global) for each element of a box; `global` is null outside the tensor.
template <class Visit>
void each_element(std::uint32_t address, const TensorMap& map, Coordinates coord, int rank, Visit visit) {
  if (address % 128 != 0 || coord[0] % 8 != 0) fault("a TMA box is misaligned");
  char* const start = static_cast<char*>(shared_pointer(address, box_bytes(map), rank)) - address;
  for (std::int64_t row = 0; row < map.box[1] * map.box[2] * map.box[3]; ++row) {
    char* global = map.data;
    bool inside = true;
    for (std::int64_t axis = 1, rest = row; axis < 4; rest /= map.box[axis++]) {
      const std::int64_t index = coord[axis] + rest % map.box[axis];
      inside = inside && index >= 0 && index < map.sizes[axis];
      global += inside ? index * map.stride_bytes[axis] : 0;
    }
    for (std::int64_t x = coord[0]; x < coord[0] + map.box[0]; ++x, address += 2) {
      visit(start + (map.swizzled ? swizzle(address) : address),
            inside && x < map.sizes[0] ? global + 2 * x : nullptr);
    }
  }
}

/// An operand in shared memory: "Shared Memory Matrix Layout" and "Matrix Descriptor Format" in the PTX ISA.
class Matrix {
 public:
  Matrix(std::uint64_t descriptor, bool transposed, std::int64_t time)
      : time_(time),
        start_((descriptor & 0x3fff) << 4),
        leading_((descriptor >> 16 & 0x3fff) << 4),
        stride_((descriptor >> 32 & 0x3fff) << 4),
        swizzled_(descriptor >> 62 == 1),
        transposed_(transposed) {}

  /// Calls put(i, k, cell) for 16 k and eight i, which count along M or N from `first`.
  template <class Put>
  void read(int first, Put put) const {
    for (int k = 0; k < 16; k += 8) {
      for (int line = 0; line < 8; ++line) {
        if (transposed_) {
          const Piece cells = piece(first, k + line);
          for (int i = 0; i < 8; ++i) put(i, k + line, cells[i]);
        } else {
          const Piece cells = piece(first + line, k);
          for (int i = 0; i < 8; ++i) put(line, k + i, cells[i]);
        }
      }
    }
  }

 private:
  using Piece = std::array<std::uint16_t, 8>;

  /// The 16 bytes that start at a cell. They run along K, or along M or N if it is transposed.
  Piece piece(unsigned index, unsigned k) const {
    std::uint32_t address = start_;
    if (transposed_) {
      address += index / 64 * leading_ + k / 8 * stride_ + k % 8 * 128 + index % 64 * 2;
    } else if (swizzled_) {
      address += index / 8 * stride_ + index % 8 * 128 + k * 2;
    } else {
      address += index / 8 * stride_ + k / 8 * leading_ + index % 8 * 16 + k % 8 * 2;
    }
    if (swizzled_) address = swizzle(address);
    if (address + sizeof(Piece) > memory_.size()) fault("wgmma reads outside shared memory");
    if (fences_.readable[address / 16] > time_) fault("wgmma reads a cp.async with no fence between them");
    Piece cells;
    std::memcpy(cells.data(), &memory_[address], sizeof(Piece));
    return cells;
  }

  std::span<std::byte> memory_ = dynamic_shared(cluster_rank());
  const Fences& fences_ = fences(cluster_rank());
  std::int64_t time_;
  std::uint32_t start_, leading_, stride_;
  bool swizzled_, transposed_;
};

struct Retiring {
  const Wgmma* wgmma;
  std::int64_t time;
  int first_row;
};

/// A warp's share of a wgmma is one mma.m16n8k16 for each eight columns.
void multiply(void* const* operands, int lanes) {
  const auto own = [&](int lane) -> const Wgmma& { return *static_cast<Retiring*>(operands[lane])->wgmma; };
  const Wgmma& first = own(0);
  const int first_row = static_cast<Retiring*>(operands[0])->first_row;
  const std::int64_t time = static_cast<Retiring*>(operands[0])->time;
  const Matrix a(first.a, first.a_transposed, time);
  const Matrix b(first.b, first.b_transposed, time);

  Mma::A of_a;
  std::array<float*, 32> sums{};
  for (int l = 0; l < lanes; ++l) {
    if (own(l).a != first.a || own(l).b != first.b)
      fault("the lanes of a warp give wgmma different descriptors");
    if (first.a_registers != nullptr) Mma::place(of_a, l, own(l).a_registers);
    if (!own(l).accumulate) std::memset(own(l).d, 0, first.columns / 2 * sizeof(float));
    sums[l] = own(l).d;
  }
  for (int row = 0; first.a_registers == nullptr && row < 16; row += 8) {
    a.read(first_row + row, [&](int i, int k, std::uint16_t cell) { of_a[row + i][k] = cell; });
  }
  const Mma mma(first.format, of_a);
  for (int column = 0; column < first.columns; column += 8) {
    Mma::B of_b;
    b.read(column, [&](int j, int k, std::uint16_t cell) { of_b[k][j] = cell; });
    mma.add(of_b, sums, column / 2);
  }
}

}  // namespace

void Mbarrier::arrive(int announced_bytes) {
  if (pending == 0) fault("an mbarrier got more arrivals than it counts");
  --pending;
  complete(-announced_bytes);
}

void Mbarrier::complete(int landed_bytes) {
  bytes -= landed_bytes;
  if (pending != 0 || bytes != 0) return;
  pending = arrivals;
  phase ^= 1;
}

void TensorMap::validate() const {
  bool valid =
      reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && box[0] % 8 == 0 && (!swizzled || box[0] == 64);
  for (int axis = 0; axis < 4; ++axis) {
    valid = valid && sizes[axis] >= 1 && box[axis] >= 1 && box[axis] <= 256;
    valid =
        valid && (axis == 0 || (stride_bytes[axis] % 16 == 0 && stride_bytes[axis] < std::int64_t{1} << 40));
  }
  if (!valid) fault("a tensor map breaks TMA's limits");
}

std::uint32_t shared_offset(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - dynamic_shared(cluster_rank()).data();
}

void* shared_pointer(std::uint32_t address, std::size_t bytes, int rank) {
  const std::span<std::byte> memory = dynamic_shared(rank);
  if (address + bytes > memory.size()) fault("an access lies outside shared memory");
  return &memory[address];
}

void tma_load(std::uint32_t target, const TensorMap& map, Coordinates coord, std::uint32_t barrier,
              int rank) {
  std::memset(shared_pointer(target, box_bytes(map), rank), 0xff, box_bytes(map));
  defer([=] {
    each_element(target, map, coord, rank, [](char* shared, const char* global) {
      global != nullptr ? std::memcpy(shared, global, 2) : std::memset(shared, 0, 2);
    });
    static_cast<Mbarrier*>(shared_pointer(barrier, 8, rank))->complete(static_cast<int>(box_bytes(map)));
  });
}

void tma_store(std::uint32_t source, const TensorMap& map, Coordinates coord) {
  in_flight().stores.emplace_back([=, rank = cluster_rank()] {
    each_element(source, map, coord, rank, [](const char* shared, char* global) {
      if (global != nullptr) std::memcpy(global, shared, 2);
    });
  });
}

void tma_store_wait() {
  for (auto& stores = in_flight().stores; !stores.empty(); stores.pop_front()) stores.front()();
}

void start_copy(std::uint32_t target, const void* source, std::size_t bytes) {
  if ((target | reinterpret_cast<std::uintptr_t>(source)) % bytes != 0) fault("a cp.async is misaligned");
  std::memset(shared_pointer(target, bytes, cluster_rank()), 0xff, bytes);
  in_flight().open_copies.push_back({cluster_rank(), target, source, bytes});
}

void cp_async_commit() {
  InFlight& own = in_flight();
  own.copy_groups.emplace_back().swap(own.open_copies);
}

void cp_async_wait(int pending) {
  for (auto& groups = in_flight().copy_groups; std::ssize(groups) > pending; groups.pop_front())
    land(groups.front());
}

void cp_async_arrive(Mbarrier& barrier) {
  defer([copies = std::exchange(in_flight().open_copies, {}), &barrier] {
    land(copies);
    barrier.arrive();
  });
}

void fence_proxy_async() { ++fences(cluster_rank()).now; }

void start_wgmma(const Wgmma& wgmma) {
  in_flight().open_group.push_back({wgmma, fences(cluster_rank()).now});
}

void wgmma_commit() {
  InFlight& own = in_flight();
  own.groups.emplace_back().swap(own.open_group);
}

void wgmma_wait(int pending) {
  for (auto& groups = in_flight().groups; std::ssize(groups) > pending; groups.pop_front()) {
    for (const auto& [wgmma, time] : groups.front()) {
      Retiring retiring{&wgmma, time, static_cast<int>(threadIdx.x / 32 % 4 * 16)};
      execute(multiply, &retiring);
    }
  }
}

}  // namespace tenon::model
