// ---- Loading gate and up weights together ------------------------------------------------------
// The map sees them as [expert][group][gate or up][8 rows][k], so one box alternates between eight
// rows of each, and a thread's two rows of a fragment are the gate and the up of one output.

class GatedLoader {
 public:
  DEVICE GatedLoader(const TensorMap &map, const TensorMap &, int, int first, int, int plane,
                     bool evict_first)
      : map_(&map), group_(first / 16), plane_(plane), evict_first_(evict_first) {}

  static constexpr u32 bytes = MmaATile::kBytes;

  DEVICE void load(u32 tile, u32 barrier, int k) const {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define LOAD_BOX(options, operands)                                                             \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"    \
               options " [%0], [%1, { %3, 0, 0, %4, %5 }], [%2]" operands ";"                   \
               ::"r"(tile + MmaATile::offset(0, along)), "l"(map_), "r"(barrier),            \
               "r"(MmaATile::in_map(k) + along), "r"(group_), "r"(plane_), "l"(policy) : "memory")
#pragma unroll
    for (int along = 0; along < kTileK; along += MmaATile::kLine) {
      if (evict_first_) LOAD_BOX(".L2::cache_hint", ", %6");
      if (!evict_first_) LOAD_BOX("", "");
    }
#undef LOAD_BOX
  }

 private:
  const TensorMap *map_;
  int group_, plane_;
  bool evict_first_;
};
