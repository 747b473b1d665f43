// ---- TMA ---------------------------------------------------------------------------------------

DEVICE void prefetch_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies a box into this block, or into the blocks in the mask `receivers`. What lies outside the
// tensor arrives as zeros, and counts towards the barrier's bytes all the same.
//
// A load that is not to be evicted first carries no hint at all. An `evict_normal` policy is not
// the default: it slowed kernels whose blocks share operands by up to a third.
template <int Receivers>
DEVICE void load_box(const TensorMap &map, u32 to, u32 barrier, int x, int y, int z, u16 receivers,
                     bool evict_first) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define LOAD_BOX(options, operands)                                                             \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"    \
               options " [%0], [%1, { %3, %4, %5 }], [%2]" operands ";"                         \
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(receivers),        \
               "l"(policy) : "memory")
  if (Receivers == 1 && !evict_first) LOAD_BOX("", "");
  if (Receivers == 1 && evict_first) LOAD_BOX(".L2::cache_hint", ", %7");
  if (Receivers > 1 && !evict_first) LOAD_BOX(".multicast::cluster", ", %6");
  if (Receivers > 1 && evict_first) LOAD_BOX(".multicast::cluster.L2::cache_hint", ", %6, %7");
#undef LOAD_BOX
}

// An operand's tile in a stage: lines of 128 bytes, with their 16-byte vectors swizzled.
template <int Rows, bool KMajor>
struct OperandTile {
  static constexpr bool kKMajor = KMajor;
  static constexpr u32 kLine = 128 / kSize;
  static constexpr u32 kRowBytes = kTileK * kSize, kBytes = Rows * kRowBytes;

  static DEVICE int in_map(int k) { return k; }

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
};

{% if config.packed %}
// A tile of 4-bit codes. Each row is one line, and the tensor map counts bytes.
using MmaARows = StageRows<0, kTileM, kTileK / 2>;
struct MmaATile : MmaARows {
  static constexpr u32 kLine = kTileK, kBytes = kTileM * kRowBytes;

  static DEVICE int in_map(int k) { return k / 2; }
};
{% else %}
using MmaATile = OperandTile<kTileM, kMmaAKMajor>;
{% endif %}
using MmaBTile = OperandTile<kTileN, kMmaBKMajor>;

// This block's part in loading an operand for one output tile. Blocks side by side along n need
// the same mma_a, and the other way round; each fetches its share for all of them.
template <class Layout, bool IsMmaA>
class TmaLoader {
 public:
  // TMA takes about 20 cycles to fill one row outside the tensor with zeros, far longer than to
  // load one. So the share that crosses the edge has a map of its own, with a shorter box, and
  // the rows beyond keep whatever they held: they only reach outputs that are never stored.
  DEVICE TmaLoader(const TensorMap &map, const TensorMap &edge, int rows, int first, int extent,
              int plane, bool evict_first)
      : map_(&map), first_(first), plane_(plane), evict_first_(evict_first) {
    int share = (kKMajor ? rows : kTileK) / kReceivers;
    part_ = share * (IsMmaA ? Cluster::rank_n() : Cluster::rank_m());
    if (kClips) {
      rows = min(max(extent - first, 0), rows);
      if (rows - part_ < share) map_ = &edge;
      idle_ = rows <= part_;
    }
    bytes = rows * Layout::kRowBytes;
  }

  u32 bytes;  // that arrive for one tile of the operand, from all blocks that load it

  DEVICE void load(u32 tile, u32 barrier, int k, int part = 0) const {
    if (idle_) return;
    constexpr u32 kRow = (1 << kClusterM) - 1, kColumn = ((1 << kClusterM * kClusterN) - 1) / kRow;
    u16 receivers = IsMmaA ? kColumn << Cluster::rank_m() : kRow << Cluster::rank_n() * kClusterM;
#pragma unroll
    for (u32 along = 0; along < (kKMajor ? kTileK : kRows); along += Layout::kLine) {
      u32 to = tile + (kKMajor ? Layout::offset(0, along) : Layout::offset(along, 0)) + part_ * 128;
      load_box<kReceivers>(*map_, to, barrier, (kKMajor ? Layout::in_map(k) : first_) + along,
                         (kKMajor ? first_ : k) + part_, plane_ + part, receivers, evict_first_);
    }
  }

 private:
  static constexpr int kRows = IsMmaA ? kTileM : kTileN,
                       kReceivers = IsMmaA ? kClusterN : kClusterM;
  static constexpr bool kKMajor = IsMmaA ? kMmaAKMajor : kMmaBKMajor;
  static constexpr bool kClips =
      kKMajor && !(kGrouped && IsMmaA != kExchange);  // experts start anywhere

  const TensorMap *map_;
  int first_, plane_, part_;
  bool evict_first_, idle_ = false;
};
