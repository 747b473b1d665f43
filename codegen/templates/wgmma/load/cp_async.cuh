// ---- Loads by cp.async: gathered tokens, and block scales --------------------------------------
// TMA can neither follow an index nor take any strides, so the producer's threads copy these.

// Each does nothing unless it is `wanted`, and gives zeros unless it is `inside` its tensor along k.
// A branch around a copy would cost three more instructions than this predicate.
DEVICE void copy_vector(u32 to, const void *from, bool wanted, bool inside) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
               ::"r"(to), "l"(from), "r"(inside ? 16 : 0), "r"(u32(wanted)) : "memory");
}

DEVICE void copy_scale(u32 to, const float *from, bool wanted, bool inside) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 4, %2; }"
               ::"r"(to), "l"(from), "r"(inside ? 4 : 0), "r"(u32(wanted)) : "memory");
}

// Arrives at the barrier once this thread's copies so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// A stage's scales, for each 128 of k: those of the tokens, then those of the weights. A tile starts
// at a multiple of its size, so its weights share a scale in runs of kScaleRun rows. Gated weights
// alternate between gate and up, and have two scales for each run.
struct StageScales {
  static constexpr int kTokens = kExchange ? kTileN : kTileM;
  static constexpr int kPerRun = kGated ? 2 : 1;
  static constexpr int kWeights = (kExchange ? kTileM : kTileN) / kScaleRun * kPerRun;
  static constexpr int kBlockBytes = (kTokens + (kWeights + 1) / 2 * 2) * 4;

  static DEVICE u32 tokens(u32 stage, int block) {
    return smem_base() + kScalesAt + (stage * (kTileK / 128) + block) * kBlockBytes;
  }
  static DEVICE u32 weights(u32 stage, int block) { return tokens(stage, block) + 4 * kTokens; }
};

// One producer thread's copies for an output tile. Rows beyond the tile's end are left as they are:
// they only reach outputs that are never stored.
class AsyncLoader {
 public:
  DEVICE AsyncLoader(const Params &params, const Tile &tile, u32 warp)
      : params_(params), warp_(warp), first_(kExchange ? tile.n : tile.m),
        rows_(min((kExchange ? tile.n_end : tile.m_end) - first_, StageScales::kTokens)) {
    if (kGathers) {
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        tokens_[i] = row(i) < rows_ ? params.gather.token_of(first_ + row(i)) : 0;
      }
    }
    if (kBlockScales) {
      const Scales &scales = kExchange ? params.scales_m : params.scales_n;
      int extent = kExchange ? params.extent_m : params.extent_n;
      int at = (kExchange ? tile.m : tile.n) + lane() / StageScales::kPerRun * kScaleRun;
      at = weight_row<Traits>(at + lane() % StageScales::kPerRun * 8, extent);
      weight_scale_ = scales.of(kGrouped ? tile.plane : 0, min(at, extent - 1) / 128);
    }
  }

  // For the step that begins at `k`.
  DEVICE void load(const PipelineState &pipeline, int k) const {
    if (kGathers) load_tokens(pipeline.mma_b(), k);
    if (kBlockScales) {
#pragma unroll
      for (int block = 0; block < kTileK / 128; ++block) load_scales(pipeline.stage, block, k);
    }
    arrive_after_copies(pipeline.full());
  }

 private:
  static constexpr int kOwned = (StageScales::kTokens + 32 * kProducers - 1) / (32 * kProducers);

  // The rows of the tile whose addresses this thread knows. Gathering warps take four at a time.
  DEVICE int row(int owned) const {
    int slot = 32 * owned + lane();
    return kGathers ? slot / 4 * 16 + 4 * warp_ + slot % 4 : slot;
  }

  // Eight lanes copy one line of a row, so a warp copies four rows at once.
  DEVICE void load_tokens(u32 tile, int k) const {
    constexpr int kLine = MmaBTile::kLine;
    int along = lane() % 8 * (kLine / 8), first_row = 4 * warp_ + lane() / 8;
    const char *from = params_.gather.data + (k + along) * kSize;
    tile += MmaBTile::offset(first_row, along);
#pragma unroll
    for (int i = 0; i < (kTileN + 15) / 16; ++i) {
      if (i % 4 == 0 && 16 * i >= rows_) break;
      u32 token = __shfl_sync(~0u, tokens_[i / 8], i % 8 * 4 + lane() / 8);
#pragma unroll
      for (int line = 0; line < kTileK; line += kLine) {
        copy_vector(tile + MmaBTile::offset(16 * i, line),
                    from + u64(token) * params_.gather.row_bytes + line * kSize,
                    16 * i + first_row < rows_, k + line + along < params_.k);
      }
    }
  }

  DEVICE void load_scales(u32 stage, int block, int k) const {
    const Scales &tokens = kExchange ? params_.scales_n : params_.scales_m;
    const Scales &weights = kExchange ? params_.scales_m : params_.scales_n;
    bool inside = k + 128 * block < params_.k;
    int index = inside ? k / 128 + block : 0;
    const float *from = tokens.of(0, kGathers ? 0 : first_ + lane(), index);
    u32 to = StageScales::tokens(stage, block);
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      long long further = (long long)(kGathers ? tokens_[i] : 32 * i) * tokens.row_stride;
      copy_scale(to + 4 * row(i), from + further, row(i) < rows_, inside);
    }
    copy_scale(StageScales::weights(stage, block) + 4 * lane(),
               weight_scale_ + (long long)index * weights.k_stride,
               warp_ + 1 == kProducers && lane() < StageScales::kWeights, inside);
  }

  const Params &params_;
  const u32 warp_;
  const int first_, rows_;
  int tokens_[kOwned];
  const float *weight_scale_;
};
