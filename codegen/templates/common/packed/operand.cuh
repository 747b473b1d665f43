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
      : extent_(params.extent_m), first_group_(thread / kThreadsAGroup),
        groups_(u32(params.k) / kGroup - first_group_),
        to_(first_group_ * kTileM + thread % kThreadsAGroup * 8) {
    int row = tile.m + thread % kThreadsAGroup * 8;
    exists_ = row < tile.m_end && first_group_ < min(kGroupsAtOnce, u32(kStageGroups));
    if (!kInterleaved) row = weight_row<Traits>(row, params.extent_m);
    u64 start = (u64(tile.plane) * (u32(params.k) / kGroup) + first_group_) * extent_ + row;
    scales_ = params.group_scales + start * sizeof(Scale), zeros_ = params.zeros + start;
  }

  // A lone producer warp runs this beside busy consumers, so a copy costs only an addition.
  DEVICE void load(u32 scales, u32 k) const {
    if (!exists_) return;
    int left = groups_ - int(k / kGroup);
    u64 skipped = u64(k / kGroup) * extent_, step = u64(kGroupsAtOnce) * extent_;
    const char *from = scales_ + skipped * sizeof(Scale), *zeros = zeros_ + skipped;
#pragma unroll
    for (int group = 0; group < kStageGroups; group += kGroupsAtOnce) {
      if (kStageGroups % kGroupsAtOnce && group && group + first_group_ >= kStageGroups) break;
      u32 to = to_ + group * kTileM;
      copy_async<8 * sizeof(Scale)>(scales + to * sizeof(Scale), from, group < left);
      if (kHasZeros) copy_async<8>(scales + kZerosAt + to, zeros, group < left);
      from += step * sizeof(Scale), zeros += step;
    }
  }

 private:
  static constexpr u32 kThreadsAGroup = kTileM / 8, kGroupsAtOnce = Threads / kThreadsAGroup;

  const u32 extent_, first_group_;
  const int groups_;  // from this thread's first to the end of k
  const u32 to_;
  bool exists_;
  const char *scales_, *zeros_;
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

{% if config.packed.codes == "e2m1" and config.dtype == "bf16" %}
  // The scales, combined by OR. If that is below kSmallScales, then `small_operand` will do.
  DEVICE u32 scale_bits() const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) bits |= scales_[i / 2][i % 2];
    return bits;
  }

  DEVICE void small_operand(int block, int step, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = widen_and_scale(codes_[block][i % 2], step % 2 * 2 + i / 2, scales_[block][i % 2]);
    }
  }

{% endif %}
  DEVICE float scale(int block, int half) const { return scale_of(scales_[block][half]); }

 private:
  u32 codes_[kBlocks][2], scales_[kBlocks][2], zeros_[kBlocks][2];
};
