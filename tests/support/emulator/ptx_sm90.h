// Hopper's barriers, TMA loads and wgmma, for k-major 16-bit operands and without clusters.
// A load lands only when somebody waits for it, and a wgmma reads its stage only then too.

namespace ptx {

using u64 = unsigned long long;

struct Barrier {
  int arrivals, pending, bytes, phase;
  std::vector<std::function<void()>> in_flight;

  void count(int arrived, int more_bytes) {
    ++emulator::progress, pending -= arrived, bytes += more_bytes;
    require(pending >= 0, "too many arrivals at a barrier");
    if (!pending && !bytes) phase ^= 1, pending = arrivals;
  }
};
static std::map<unsigned, Barrier> barriers;

inline void barrier_init(unsigned at, int arrivals) { barriers[at] = {arrivals, arrivals}; }
inline void barrier_expect(unsigned at, int bytes) { barriers.at(at).count(1, bytes); }

// The other warps then have a turn, in which a producer may overwrite what was just released.
inline void barrier_arrive(unsigned at) {
  barriers.at(at).count(1, 0);
  emulator::pause(emulator::kPolling), ++emulator::progress;
}

inline void barrier_wait(unsigned at, int parity) {
  for (Barrier &barrier = barriers.at(at); barrier.phase == parity;) {
    for (auto &land : std::exchange(barrier.in_flight, {})) land();
    if (barrier.phase == parity) emulator::pause(emulator::kPolling);
  }
  ++emulator::progress;
}

inline void elect(unsigned &chosen) { exchange(0), chosen = lane() == 0; }

template <unsigned Bytes>
void copy_if(unsigned wanted, unsigned to, const void *from, unsigned read) {
  if (wanted) cp_async_ca_shared_global(to, from, Bytes, read);
}

inline void arrive_after_copies(unsigned at) {
  auto copies = std::exchange(emulator::self().groups.back(), {});
  ++emulator::progress;
  barriers.at(at).in_flight.push_back([=] {
    for (auto [to, from, bytes, read] : copies) memset(to, 0, bytes), memcpy(to, from, read);
    barriers.at(at).count(1, 0);
  });
}

inline unsigned swizzled(unsigned address, unsigned span_bytes) {
  return address ^ (address >> 7 & (span_bytes / 16 - 1)) << 4;
}

inline void load_box(unsigned to, const void *described, std::vector<int> corner, unsigned barrier) {
  EmulatedMap map = *static_cast<const EmulatedMap *>(described);
  unsigned size = map.strides[0], bytes = size;
  for (unsigned axis = 0; axis < corner.size(); ++axis) bytes *= map.box[axis];
  require(to % 128 == 0 && to + bytes <= emulator::smem_bytes, "TMA to a bad address");
  memset(smem + to, 0xFF, bytes);
  ++emulator::progress;
  barriers.at(barrier).in_flight.push_back([=] {
    for (unsigned element = 0; element < bytes / size; ++element) {
      const char *from = map.data;
      for (unsigned axis = 0, rest = element; axis < corner.size(); rest /= map.box[axis++]) {
        unsigned index = corner[axis] + rest % map.box[axis];
        from = from && index < map.extents[axis] ? from + index * map.strides[axis] : nullptr;
      }
      char *at = smem + swizzled(to + element * size, map.swizzle_bytes);
      from ? memcpy(at, from, size) : memset(at, 0, size);
    }
    barriers.at(barrier).count(0, -bytes);
  });
}

inline void load_box_3d(unsigned to, const void *map, int x, int y, int z, unsigned barrier, u64 = 0) {
  load_box(to, map, {x, y, z}, barrier);
}

inline void load_box_5d(unsigned to, const void *map, int x, int w, int v, unsigned barrier, u64 = 0) {
  load_box(to, map, {x, 0, 0, w, v}, barrier);
}

// Each warp of a warpgroup has 16 rows, laid out as mma.sync's are. mma_a is in four registers, or
// has a descriptor as mma_b does.
template <class H, class... Operands>
void wgmma(unsigned accumulate, Operands &&...operands) {
  std::vector<float *> sums;
  std::vector<u64> descriptors;
  std::array<unsigned, 4> registers = {};
  unsigned *next = registers.data();
  auto sort = [&]<class T>(T &operand) {
    if constexpr (std::is_same_v<T, float>) sums.push_back(&operand);
    else if constexpr (sizeof(T) == 8) descriptors.push_back(operand);
    else *next++ = operand;
  };
  (sort(operands), ...);
  std::array<std::array<unsigned, 4>, 4> quad;
  std::copy_n(exchange(registers) + lane() / 4 * 4, 4, quad.begin());
  unsigned first_row = threadIdx.x / 32 % 4 * 16 + lane() / 4, first_column = lane() % 4 * 2;

  emulator::self().products.back().push_back([=] {
    auto stored = [](u64 descriptor, unsigned row, unsigned k) {
      require(descriptor >> 62 == 1, "only the swizzle of 128 bytes is emulated");
      unsigned start = (descriptor & 0x3FFF) * 16, group_bytes = (descriptor >> 32 & 0x3FFF) * 16;
      unsigned at = swizzled(start + row / 8 * group_bytes + row % 8 * 128 + 2 * k, 128);
      return H::value(*reinterpret_cast<const unsigned short *>(smem + at));
    };
    for (unsigned i = 0; i < sums.size(); ++i) {
      double sum = accumulate ? *sums[i] : 0;
      for (unsigned k = 0, half = i / 2 % 2; k < 16; ++k) {
        float a = descriptors.size() == 2 ? stored(descriptors[0], first_row + 8 * half, k)
                                          : H::value(quad[k % 8 / 2][half + k / 8 * 2] >> k % 2 * 16);
        sum += a * stored(descriptors.back(), i / 4 * 8 + first_column + i % 2, k);
      }
      *sums[i] = sum;
    }
  });
}

inline void wgmma_commit_group_sync_aligned() { emulator::self().products.emplace_back(); }

inline void wgmma_wait_group_sync_aligned(unsigned pending) {
  for (auto &groups = emulator::self().products; groups.size() > pending + 1; groups.pop_front()) {
    for (auto &multiply : groups.front()) multiply();
  }
  exchange(0);
}

}  // namespace ptx
