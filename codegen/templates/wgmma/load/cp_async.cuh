// ---- Loads by cp.async: gathered tokens, and scales --------------------------------------------
// TMA can neither follow an index nor take any strides, so the producer's threads copy these.

// Each does nothing unless it is `wanted`, and gives zeros unless it is `inside` its tensor along
// k. A branch around a copy would cost three more instructions than this predicate.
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

// A stage's scales, for each 128 of k: those of the tokens, then those of the weights. A tile
// starts at a multiple of its size, so its weights share a scale in runs of kScaleRun rows. Gated
// weights alternate between gate and up, and have two scales for each run.
struct StageScales {
  static constexpr int kTokens = kExchange ? kTileN : kTileM;
  static constexpr int kPerRun = kGated ? 2 : 1;
  static constexpr int kWeights = (kExchange ? kTileM : kTileN) / kScaleRun * kPerRun;
  static constexpr int kBlockBytes = (kTokens + (kWeights + 1) / 2 * 2) * 4;

  static DEVICE u32 tokens(u32 stage, int block) {
    return smem_base() + kScalesAt + (stage * (kTileK / 128) + block) * kBlockBytes;
  }
  static DEVICE u32 weights(u32 stage, int block) { return tokens(stage, block) + 4 * kTokens; }

  // Of a token's scale. The loop that runs ahead reads those of a thread's two rows, 8 apart, at once.
  static DEVICE u32 place(u32 row) {
    return kRunsAhead ? row / 16 * 16 + row % 8 * 2 + row / 8 % 2 : row;
  }
};

// One producer thread's copies for an output tile, step after step. Rows beyond the tile's end are
// left as they are: they only reach outputs that are never stored.
//
// A producer warp issues an instruction only about every ten clocks beside busy consumers, so all
// that a step needs is worked out once for the tile.
class AsyncLoader {
 public:
  DEVICE AsyncLoader(const Params &params, const Tile &tile, u32 warp)
      : params_(params), thread_(32 * warp + lane()), k_(tile.k(0)){{ ", groups_(params, tile, thread_)" if config.packed else "" }} {
    int first = kExchange ? tile.n : tile.m;
    rows_ = min((kExchange ? tile.n_end : tile.m_end) - first, StageScales::kTokens);
    auto token = [&](int row) { return row < rows_ ? params.gather.token_of(first + row) : 0; };
    if (kGathers) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        row_starts_[i] = token(16 * i + thread_ / 8) * (params.gather.row_bytes / 16);
      }
    }
    if (kBlockScales) {
#pragma unroll
      for (int i = 0; i < kPointers; ++i) {
        int row = thread_ + i * kThreadsHere;
        token_scales_[i] = of_tokens().of(0, kGathers ? token(row) : first + row, k_ / 128);
      }
      int extent = kExchange ? params.extent_m : params.extent_n;
      int at = (kExchange ? tile.m : tile.n) + lane() / StageScales::kPerRun * kScaleRun;
      at = weight_row<Traits>(at + lane() % StageScales::kPerRun * 8, extent);
      weight_scale_ =
          of_weights().of(kGrouped ? tile.plane : 0, min(at, extent - 1) / 128, k_ / 128);
    }
  }

  DEVICE void load_next(const PipelineState &pipeline) {
    if (kGathers) load_tokens(pipeline.mma_b());
    if (kBlockScales) {
#pragma unroll
      for (int block = 0; block < kTileK / 128; ++block) load_scales(pipeline.stage, block);
    }
{% if config.packed %}
    groups_.load(pipeline.group_scales(), k_);
{% endif %}
    arrive_after_copies(pipeline.full());
    k_ += kTileK;
  }

 private:
  static constexpr int kThreadsHere = 32 * kProducers, kCopies = (kTileN + 15) / 16;
  static constexpr int kScalesEach = (StageScales::kTokens + kThreadsHere - 1) / kThreadsHere;
  static constexpr int kPointers = kGathers ? kScalesEach : 1;

  DEVICE const Scales &of_tokens() const { return kExchange ? params_.scales_n : params_.scales_m; }
  DEVICE const Scales &of_weights() const {
    return kExchange ? params_.scales_m : params_.scales_n;
  }

  // Eight threads copy one line of a row, so the producer copies 16 rows at once.
  DEVICE void load_tokens(u32 tile) const {
    constexpr int kLine = MmaBTile::kLine;
    int along = thread_ % 8 * (kLine / 8), left = rows_ - thread_ / 8;
    auto from = reinterpret_cast<const uint4 *>(params_.gather.data + (k_ + along) * kSize);
    tile += MmaBTile::offset(thread_ / 8, along);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i && i % 4 == 0 && 16 * i >= rows_) break;
#pragma unroll
      for (int line = 0; line < kTileK / kLine; ++line) {
        copy_vector(tile + MmaBTile::offset(16 * i, line * kLine), from + row_starts_[i] + 8 * line,
                    16 * i < left, k_ + along + line * kLine < params_.k);
      }
    }
  }

  DEVICE void load_scales(u32 stage, int block) {
    bool inside = block == 0 || k_ + 128 * block < params_.k;
    u32 to = StageScales::tokens(stage, block) + 4 * StageScales::place(thread_);
    auto copy_all = [&](long long row_stride) {
#pragma unroll
      for (int i = 0; i < kScalesEach; ++i) {
        const float *from =
            kGathers ? token_scales_[i % kPointers] : token_scales_[0] + 32 * i * row_stride;
        copy_scale(to + 4 * i * kThreadsHere, from, i * kThreadsHere < rows_ - thread_, inside);
      }
    };
    // Where the rows' scales are neighbours, the addresses differ by constants.
    if (kGathers || kScalesEach == 1 || of_tokens().row_stride == 1) {
      copy_all(1);
    } else {
      copy_all(of_tokens().row_stride);
    }
    copy_scale(StageScales::weights(stage, block) + 4 * thread_, weight_scale_,
               thread_ < StageScales::kWeights, inside);
#pragma unroll
    for (const float *&scale : token_scales_) scale += of_tokens().k_stride;
    weight_scale_ += of_weights().k_stride;
  }

  const Params &params_;
  const int thread_;
  int k_, rows_;
  u32 row_starts_[kCopies];  // in vectors of 16 bytes
  const float *token_scales_[kPointers], *weight_scale_;
{% if config.packed %}
  GroupLoader<kThreadsHere> groups_;
{% endif %}
};
