// Hopper's barriers, TMA loads and wgmma, for k-major operands of 16 bits or e4m3.
// A load lands only when somebody waits for it, and a wgmma reads its stage only then too.

namespace ptx {

using u64 = unsigned long long;

using emulator::Barrier;

// An address from mapa has its block's rank, plus one, in its highest byte.
inline void mapa_shared_cluster_u32(unsigned &to, unsigned at, unsigned rank) {
  require(rank < emulator::cluster_threads / blockDim.x, "a block beyond the cluster");
  to = at | (rank + 1) << 24;
}

inline Barrier &barrier_at(unsigned at) {
  unsigned rank = at >> 24 ? (at >> 24) - 1 : emulator::rank;
  require(!emulator::ended[rank], "a signal to a block that has left");
  require(emulator::barriers[rank].count(at & 0xFFFFFF), "a barrier that was not set up");
  return emulator::barriers[rank][at & 0xFFFFFF];
}

inline void barrier_init(unsigned at, int arrivals) {
  emulator::barriers[emulator::rank][at] = {arrivals, arrivals};
}

inline void barrier_expect(unsigned at, int bytes) { barrier_at(at).count(1, bytes); }

// The other warps then have a turn, in which a producer may overwrite what was just released.
inline void barrier_arrive(unsigned at) {
  barrier_at(at).count(1, 0);
  emulator::pause(emulator::kPolling), ++emulator::progress;
}

inline void barrier_wait(unsigned at, int parity) {
  for (Barrier &barrier = barrier_at(at); barrier.phase == parity;) {
    for (auto &land : std::exchange(barrier.in_flight, {})) land();
    if (barrier.phase == parity) emulator::pause(emulator::kPolling);
  }
  ++emulator::progress;
}

inline void await_count(const unsigned &count, unsigned enough) {
  ++emulator::progress;
  do emulator::pause(emulator::kPolling); while (count < enough);
  ++emulator::progress;
}

inline void bar_sync(unsigned name, unsigned threads) {
  unsigned &arrivals = emulator::named_barriers[emulator::rank][name];
  await_count(arrivals, (arrivals++ / threads + 1) * threads);
}

inline void barrier_cluster_arrive_relaxed_aligned() {
  ++emulator::cluster_arrivals, ++emulator::self().cluster_arrivals;
}

inline void barrier_cluster_wait_aligned() {
  await_count(emulator::cluster_arrivals, emulator::self().cluster_arrivals * emulator::cluster_threads);
}

// It spoils its place at once, and lands when somebody waits for it.
inline void send_word(unsigned to, unsigned word, unsigned barrier) {
  require(to >> 24 == barrier >> 24 && (to & 0xFFFFFF) < emulator::smem_bytes, "st.async to a bad address");
  Barrier &counter = barrier_at(barrier);
  auto *place = reinterpret_cast<unsigned *>(emulator::memories[(to >> 24) - 1] + (to & 0xFFFFFF));
  *place = ~0u, ++emulator::progress;
  counter.in_flight.push_back([=, &counter] { *place = word, counter.count(0, -4); });
}

inline void ld_volatile_shared_f32(float &to, unsigned at) { to = *reinterpret_cast<float *>(smem + at); }

inline void ld_volatile_shared_v2_f32(float &first, float &second, unsigned at) {
  float2 pair = *reinterpret_cast<float2 *>(smem + at);
  first = pair.x, second = pair.y;
}

struct E4m3 {
  static constexpr unsigned kBytes = 1;

  static float value(unsigned bits) {
    int exponent = bits >> 3 & 15, significand = bits % 8 + (exponent ? 8 : 0);
    float size = (bits & 127) == 127 ? NAN : (significand << max(exponent, 1)) / 1024.0f;
    return bits & 128 ? -size : size;
  }

  static unsigned saturated(float x) {
    if (isnan(x)) return 127;
    float size = min(std::fabs(x), 448.0f);
    int exponent = max(std::ilogb(size), -6);
    return std::signbit(x) << 7 | (exponent + 6) * 8 + int(std::nearbyint(std::ldexp(size, 3 - exponent)));
  }
};

inline void cvt_rn_satfinite_e4m3x2_f32(unsigned short &to, float high, float low) {
  to = E4m3::saturated(high) << 8 | E4m3::saturated(low);
}

inline void elect(unsigned &chosen) { exchange(0), chosen = lane() == 0; }

template <unsigned Bytes>
void copy_if(unsigned wanted, unsigned to, const void *from, unsigned read) {
  if (wanted) cp_async_ca_shared_global(to, from, Bytes, read);
}

inline void arrive_after_copies(unsigned at) {
  auto copies = std::exchange(emulator::self().groups.back(), {});
  ++emulator::progress;
  barrier_at(at).in_flight.push_back([=] {
    for (auto [to, from, bytes, read] : copies) memset(to, 0, bytes), memcpy(to, from, read);
    barrier_at(at).count(1, 0);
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
  barrier_at(barrier).in_flight.push_back([=] {
    for (unsigned element = 0; element < bytes / size; ++element) {
      const char *from = map.data;
      for (unsigned axis = 0, rest = element; axis < corner.size(); rest /= map.box[axis++]) {
        unsigned index = corner[axis] + rest % map.box[axis];
        from = from && index < map.extents[axis] ? from + index * map.strides[axis] : nullptr;
      }
      char *at = smem + swizzled(to + element * size, map.swizzle_bytes);
      from ? memcpy(at, from, size) : memset(at, 0, size);
    }
    barrier_at(barrier).count(0, -bytes);
  });
}

inline void load_box_3d(unsigned to, const void *map, int x, int y, int z, unsigned barrier, u64 = 0) {
  load_box(to, map, {x, y, z}, barrier);
}

inline void multicast_box(unsigned to, const void *map, int x, int y, int z, unsigned barrier,
                          unsigned receivers, u64 = 0) {
  unsigned own = emulator::rank;
  for (unsigned rank = 0; receivers >> rank; ++rank) {
    if (receivers >> rank & 1) emulator::enter_block(rank), load_box(to, map, {x, y, z}, barrier);
  }
  emulator::enter_block(own);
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
      unsigned at = swizzled(start + row / 8 * group_bytes + row % 8 * 128 + H::kBytes * k, 128), bits = 0;
      memcpy(&bits, smem + at, H::kBytes);
      return H::value(bits);
    };
    for (unsigned i = 0; i < sums.size(); ++i) {
      double sum = accumulate ? *sums[i] : 0;
      for (unsigned k = 0, half = i / 2 % 2; k < 32 / H::kBytes; ++k) {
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
