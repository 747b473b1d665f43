// ---- mma_a in 4 bits ---------------------------------------------------------------------------
// A stage holds the scales of kStageGroups groups, as [group][row], and their zero points likewise.

constexpr int kGroupSteps = (kGroup < kWarpK ? kGroup : kWarpK) / 16;  // a warp's, with one scale

// A thread copies those of 8 neighbouring rows. Interleaved gate and up rows come in the order that
// they have in memory.
class GroupLoader {
 public:
  DEVICE GroupLoader(const Params &params, const BlockTile &tile)
      : params_(params), exists_(tile.m + first_row() < tile.m_end) {
    int row = tile.m + first_row();
    if (!kInterleaved) row = weight_row<Traits>(row, params.extent_m);
    start_ = u64(tile.plane) * (params.k / kGroup) * params.extent_m + row;
  }

  DEVICE void load(u32 stage, u32 k) const {
#pragma unroll
    for (u32 first = 0; first < kStageGroups; first += kThreads / kThreadsAGroup) {
      u32 in_stage = first + threadIdx.x / kThreadsAGroup, group = k / kGroup + in_stage;
      if (!exists_ || in_stage >= kStageGroups) continue;
      u64 from = start_ + u64(group) * params_.extent_m;
      u32 to = in_stage * kTileM + first_row();
      bool exists = group < params_.k / kGroup;
      copy_async<8 * sizeof(Scale)>(stage + kScalesAt + to * sizeof(Scale),
                                    params_.group_scales + from * sizeof(Scale), exists);
      if (kHasZeros) copy_async<8>(stage + kZerosAt + to, params_.zeros + from, exists);
    }
  }

 private:
  static constexpr u32 kThreadsAGroup = kTileM / 8;
  static DEVICE int first_row() { return threadIdx.x % kThreadsAGroup * 8; }

  const Params &params_;
  bool exists_;
  u64 start_;
};

// A thread's part of mma_a: for each of its rows, a word of codes that lasts for two steps of 16
// along k, and the scale and the zero point of their group.
class MmaARegisters {
 public:
  DEVICE void read(u32 stage, const WarpPosition &position, int step) {
    u32 first_k = position.k_part * kWarpK, group = first_k / kGroup + 16 * step / kGroup;
    u32 from = stage + MmaARows::offset(16 * position.warp + lane() % 16, first_k / 32, step / 2);
#pragma unroll
    for (int block = 0; block < kBlocks && step % 2 == 0; ++block) {
      u32(&to)[2] = codes_[block];
      load_matrices(from + block * kBlockStride * MmaARows::kRowBytes, to[0], to[1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks && step % kGroupSteps == 0; ++i) {
      u32 row = kInterleaved ? weight_row<Traits>(position.row(0, i % 2), 0) : position.row(0, i % 2);
      u32 index = group * kTileM + row + i / 2 * kBlockStride;
      scales_[i / 2][i % 2] = reinterpret_cast<const Scale *>(smem + stage + kScalesAt)[index];
      zeros_[i / 2][i % 2] = kHasZeros ? (unsigned char)smem[stage + kZerosAt + index] : 8;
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
