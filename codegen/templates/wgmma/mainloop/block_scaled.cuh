// ---- Main loop: fp8 with a scale for each 128 of k ---------------------------------------------
// The tensor cores sum 128 products at a time. The ordinary cores scale each such sum and add it to
// the total, while another consumer has the tensor cores.

// These loads stay where they are written. Hoisted among the wgmmas, their latency would let the
// other consumer's in between, and both would then scale their sums while the tensor cores idle.
DEVICE float load_scale(u32 address) {
  float scale;
  asm volatile("ld.volatile.shared.f32 %0, [%1];" : "=f"(scale) : "r"(address) : "memory");
  return scale;
}

DEVICE float2 load_scale_pair(u32 address) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 { %0, %1 }, [%2];" : "=f"(pair.x), "=f"(pair.y)
               : "r"(address) : "memory");
  return pair;
}

// The scales of the sums that one thread holds of a block of 64 rows.
template <int Width>
class BlockFactors {
 public:
  // Columns share a scale in runs. Those that fit in registers are read while the products run.
  static constexpr int kRun = kExchange ? 8 : kScaleRun, kRuns = Width / kRun;
  static constexpr int kEarlyRuns = !kExchange || Width <= kEarlyTokens ? kRuns : kEarlyTokens / 8;

  DEVICE BlockFactors(const WarpPosition &position, u32 stage, int k_block, int block) {
    u32 tokens = StageScales::tokens(stage, k_block), weights = StageScales::weights(stage, k_block);
    along_n_ = kExchange ? tokens + lane() % 4 * 8 : weights;
    if (kExchange) {
      u32 run = weights + 4 * StageScales::kPerRun * (position.first_row / 64 + block);
      of_row_[0] = load_scale(run), of_row_[1] = kGated ? load_scale(run + 4) : of_row_[0];
    } else {
      u32 row = tokens + 4 * position.row(0, 0) + 4 * 64 * block;
      of_row_[0] = load_scale(row), of_row_[1] = load_scale(row + 4 * 8);
    }
#pragma unroll
    for (int run = 0; run < kEarlyRuns; ++run) of_column_[run] = load_columns(run);
  }

  // Each run that is used up makes room for one that was not read yet.
  DEVICE void accumulate(BlockSums &sums, const BlockSums &partial) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float2 columns = of_column_[run];
      if (run + kEarlyRuns < kRuns) of_column_[run + kEarlyRuns] = load_columns(run + kEarlyRuns);
#pragma unroll
      for (int i = run * kRun / 2; i < (run + 1) * kRun / 2; ++i) {
        sums[i] = fmaf(partial[i], of_row_[i / 2 % 2] * (i % 2 ? columns.y : columns.x), sums[i]);
      }
    }
  }

 private:
  DEVICE float2 load_columns(int run) const {
    if (kExchange) return load_scale_pair(along_n_ + 32 * run);
    float scale = load_scale(along_n_ + 4 * run);
    return {scale, scale};
  }

  u32 along_n_;
  float of_row_[2];
  float2 of_column_[kRuns];
};

template <int Width>
DEVICE void multiply_width(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                           PipelineState &pipeline) {
  constexpr int kParts = kTileK / 128 * kBlocks;
  clear(sums);
  BlockSums partial = {};  // undefined, it would make ptxas serialise the products of some widths
  fence_registers<Width>(partial);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
    pipeline.wait_full();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      int k_block = part / kBlocks, block = part % kBlocks;
      mma_fence();
#pragma unroll
      for (int k = 0; k < 128; k += kMmaK) {
        multiply_slice<Width>(partial, position, pipeline, block, 128 * k_block + k, k);
      }
      mma_commit();
      BlockFactors<Width> factors(position, pipeline.stage, k_block, block);
      mma_wait<0>();
      fence_registers<Width>(partial);
      bool last = part + 1 == kParts, all_read = factors.kEarlyRuns == factors.kRuns;
      if (last && all_read) __syncwarp(), pipeline.release();
      factors.accumulate(sums[block], partial);
      if (last && !all_read) __syncwarp(), pipeline.release();
    }
  }
  position.hand_over_mainloop();
}
