// ---- Main loop ---------------------------------------------------------------------------------
// All warps both load and multiply. A step's operands are read into registers during the step
// before it, across the end of a stage too, so one barrier for each stage is enough. A freed stage
// is refilled in kLoadParts parts, one in each step from that barrier on.

class StageLoader {
 public:
  DEVICE StageLoader(const Params &params, const BlockTile &tile)
      : mma_a_(params.mma_a, tile, tile.m_end - tile.m,
               [&](int row) { return weight_row<Traits>(tile.m + row, params.extent_m); }),
        mma_b_(params.mma_b, tile, tile.n_end - tile.n,
               [&](int row) { return kGathers ? params.gather.token_of(tile.n + row) : tile.n + row; }),
        groups_(params, tile, threadIdx.x), k_(tile.k(0)),
        k_end_(min(u32(params.k), u32(tile.k(tile.steps)))) {}

  // After the last stage it commits empty groups, so that every wait has the same count. Several
  // parts are predicated and not branched around, so that products can be scheduled between copies.
  DEVICE void load_part(u32 stage, int part) {
    if (bool needed = k_ < k_end_; needed || kLoadParts > 1) {
      mma_a_.load_part(stage, part, k_end_ - k_, needed);
      mma_b_.load_part(stage, part, k_end_ - k_, needed);
      if (part == 0 && needed) groups_.load(stage + kScalesAt, k_);
      if (part == kLoadParts - 1) k_ += kTileK;
    }
    if (part == kLoadParts - 1) commit_copies();
  }

 private:
  RowLoader<MmaARows> mma_a_;
  RowLoader<MmaBRows> mma_b_;
  GroupLoader<kThreads> groups_;
  u32 k_, k_end_;
};

struct StepRegisters {
  MmaARegisters a;
  u32 b[kFragments][2];

  DEVICE void read(u32 stage, const WarpPosition &position, int step) {
    a.read(stage, stage + kScalesAt, position, step);
    u32 chunk = position.k_part * kWarpSteps * 2 + lane() / 8 % 2;
    u32 row = position.first_column + lane() % 8 + (kFragments > 1 ? lane() / 16 * 8 : 0);
    u32 from = stage + MmaBRows::offset(row, chunk, 2 * step);
#pragma unroll
    for (int i = 0; i + 1 < kFragments; i += 2) {
      load_matrices(from + 8 * i * MmaBRows::kRowBytes, b[i][0], b[i][1], b[i + 1][0], b[i + 1][1]);
    }
    if (constexpr int i = kFragments - 1; i % 2 == 0) {
      load_matrices(from + 8 * i * MmaBRows::kRowBytes, b[i][0], b[i][1]);
    }
  }

  DEVICE void multiply(Accumulators &sums, int step) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      u32 operand[4];
      a.operand(block, step, operand);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma(&sums[block][4 * i], operand, b[i]);
    }
  }
};

// Calls `visit(block, i)` for each of a thread's sums.
template <class Visit>
DEVICE void for_each_sum(Visit visit) {
#pragma unroll
  for (int i = 0; i < kBlocks * 4 * kFragments; ++i) visit(i / (4 * kFragments), i % (4 * kFragments));
}

// Adds a tile's product to `sums`. When it returns, no warp needs the stages any more.
DEVICE void multiply(Accumulators &sums, const Params &params, const WarpPosition &position,
                     const BlockTile &tile) {
  StageLoader loader(params, tile);
#pragma unroll
  for (int i = 0; i <= (kStages - 1) * kLoadParts; ++i) {
    loader.load_part(i / kLoadParts * kStageBytes, i % kLoadParts);
  }
  await_copies<kStages - 1 - (kLoadParts > 1)>();
  __syncthreads();

  u32 stage = 0, freed = (kStages - 1) * kStageBytes;
  StepRegisters next;
  next.read(stage, position, 0);
#pragma unroll 1
  for (int left = tile.steps; left > 0; --left) {
{% if config.scale_sums %}
    Accumulators unscaled;
{% endif %}
#pragma unroll
    for (int step = 0; step < kWarpSteps; ++step) {
      StepRegisters current = next;
      if (step == kWarpSteps - 1) {  // every warp has read all of this stage
        await_copies<kStages - 2>();
        __syncthreads();
        freed = stage;
        loader.load_part(freed, 0);
        stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
        next.read(stage, position, 0);  // after the last stage it is unused; a test costs more
      } else {
        if (step + 1 < kLoadParts) loader.load_part(freed, step + 1);
        next.read(stage, position, step + 1);
      }
{% if config.scale_sums %}
      if (step % kGroupSteps == 0) for_each_sum([&](int block, int i) { unscaled[block][i] = 0; });
      current.multiply(unscaled, step);
      if (step % kGroupSteps != kGroupSteps - 1) continue;
      for_each_sum([&](int block, int i) {
        sums[block][i] += unscaled[block][i] * current.a.scale(block, i / 2 % 2);
      });
{% else %}
      current.multiply(sums, step);
{% endif %}
    }
  }
{% if config.scale_sums %}
  for_each_sum([&](int block, int i) { sums[block][i] *= kShrink; });
{% endif %}
}
