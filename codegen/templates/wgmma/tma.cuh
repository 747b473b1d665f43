// ---- TMA ---------------------------------------------------------------------------------------

DEVICE void prefetch_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE u64 cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// Copies a box into this block, or into all the blocks that share it. What lies outside the
// tensor arrives as zeros, and counts towards the barrier's bytes all the same.
template <int Sharers>
DEVICE void load_box(const TensorMap &map, u32 to, u32 barrier, int x, int y, int z, u64 policy) {
  if (Sharers == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, { %3, %4, %5 }], [%2], %6;"
        ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "l"(policy) : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, { %3, %4, %5 }], [%2], %6, %7;"
        ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(u16((1 << Sharers) - 1)),
        "l"(policy) : "memory");
  }
}

// An operand's tile in a stage: lines of 128 bytes, with their 16-byte vectors swizzled.
template <int Rows, bool KMajor, int Sharers>
struct OperandTile {
  static constexpr bool kKMajor = KMajor;
  static constexpr u32 kLine = 128 / kSize;
  static constexpr u32 kBytes = Rows * kTileK * kSize;

  static DEVICE u32 offset(u32 row, u32 k) {
    u32 line = KMajor ? k / kLine * Rows + row : row / kLine * kTileK + k;
    return line * 128 + ((KMajor ? k : row) % kLine * kSize ^ (KMajor ? row : k) % 8 * 16);
  }

  // wgmma's view of a tile from one of its corners on. Lines come in groups of 8, 1024 bytes
  // apart; only a tile that is not k-major also needs the distance between its panels.
  static DEVICE u64 descriptor(u32 corner) {
    constexpr u64 kSwizzle128 = 1ull << 62, kGroupStride = u64(1024 / 16) << 32;
    constexpr u32 kPanelStride = (KMajor ? 1 : kTileK * 128 / 16) << 16;
    return kSwizzle128 | kGroupStride | kPanelStride | (corner & 0x3FFFF) / 16;
  }

  // Loads the first `rows` rows. Blocks that share the tile each fetch their part for all.
  static DEVICE void load(const TensorMap &map, u32 tile, u32 barrier, u32 rows, int row, int k,
                          int plane, u64 policy) {
    u32 part = Sharers == 1 ? 0 : cluster_rank() * ((KMajor ? rows : kTileK) / Sharers);
#pragma unroll
    for (u32 along = 0; along < (KMajor ? kTileK : Rows); along += kLine) {
      u32 to = tile + (KMajor ? offset(0, along) : offset(along, 0)) + part * 128;
      load_box<Sharers>(map, to, barrier, (KMajor ? k : row) + along, (KMajor ? row : k) + part,
                        plane, policy);
    }
  }
};

// Blocks side by side along Q need the same P, and the other way round.
using TileP = OperandTile<kTileP, kPKMajor, kClusterQ>;
using TileQ = OperandTile<kTileQ, kQKMajor, kClusterP>;
