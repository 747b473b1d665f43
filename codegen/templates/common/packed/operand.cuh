// ---- mma_a in 4 bits ---------------------------------------------------------------------------
// A stage has the scales of kStageGroups groups, as [group][row]; and from kZerosAt bytes after their
// start, the zero points likewise.

constexpr int kGroupSteps = (kGroup < kWarpK ? kGroup : kWarpK) / 16;  // a warp's, with one scale

// Each of `Threads` threads copies those of 8 neighbouring rows. Interleaved gate and up rows come in
// the order that they have in memory.
template <u32 Threads>
class GroupLoader {
 public:
  DEVICE GroupLoader(const Params &params, const WorkTile<Traits> &tile, u32 thread)
      : params_(params), first_group_(thread / kThreadsAGroup),
        first_row_(thread % kThreadsAGroup * 8) {
    int row = tile.m + first_row_;
    exists_ = row < tile.m_end && first_group_ < kGroupsAtOnce;
    if (!kInterleaved) row = weight_row<Traits>(row, params.extent_m);
    start_ = u64(tile.plane) * (params.k / kGroup) * params.extent_m + row;
  }

  DEVICE void load(u32 scales, u32 k) const {
#pragma unroll
    for (u32 first = 0; first < kStageGroups; first += kGroupsAtOnce) {
      u32 in_stage = first + first_group_, group = k / kGroup + in_stage;
      if (!exists_ || in_stage >= kStageGroups) continue;
      u64 from = start_ + u64(group) * params_.extent_m;
      u32 to = in_stage * kTileM + first_row_;
      bool exists = group < params_.k / kGroup;
      copy_async<8 * sizeof(Scale)>(scales + to * sizeof(Scale),
                                    params_.group_scales + from * sizeof(Scale), exists);
      if (kHasZeros) copy_async<8>(scales + kZerosAt + to, params_.zeros + from, exists);
    }
  }

 private:
  static constexpr u32 kThreadsAGroup = kTileM / 8, kGroupsAtOnce = Threads / kThreadsAGroup;

  const Params &params_;
  const u32 first_group_, first_row_;
  bool exists_;
  u64 start_;
};

// A thread's part of mma_a: for each of its rows, a word of codes that lasts for two steps of 16
// along k, and the scale and the zero point of their group.
class MmaARegisters {
 public:
  DEVICE void read(u32 codes, u32 scales, const WarpPosition &position, int step) {
    u32 first_k = position.k_part * kWarpK, group = first_k / kGroup + 16 * step / kGroup;
    u32 row = position.first_row + 16 * position.warp + lane() % 16;
    u32 from = codes + MmaARows::offset(row, first_k / 32, step / 2);
#pragma unroll
    for (int block = 0; block < kBlocks && step % 2 == 0; ++block) {
      u32(&to)[2] = codes_[block];
      load_matrices(from + block * kBlockStride * MmaARows::kRowBytes, to[0], to[1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks && step % kGroupSteps == 0; ++i) {
      row = position.row(0, i % 2);
      if (kInterleaved) row = weight_row<Traits>(row, 0);
      u32 index = group * kTileM + row + i / 2 * kBlockStride;
      scales_[i / 2][i % 2] = reinterpret_cast<const Scale *>(smem + scales)[index];
      zeros_[i / 2][i % 2] = kHasZeros ? (unsigned char)smem[scales + kZerosAt + index] : 8;
    }
  }

  DEVICE void operand(int block, int step, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = widen_codes(codes_[block][i % 2], step % 2 * 2 + i / 2, zeros_[block][i % 2]);
      if (!kScalesSums) a[i] = fma_pairs(a[i], scale_pair(scales_[block][i % 2]), kSigns);
    }
  }

  DEVICE float scale(int block, int half) const { return scale_of(scales_[block][half]); }

 private:
  u32 codes_[kBlocks][2], scales_[kBlocks][2], zeros_[kBlocks][2];
};
