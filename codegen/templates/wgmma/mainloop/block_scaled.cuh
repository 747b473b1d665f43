// ---- Main loop: fp8 with a scale for each 128 of k ---------------------------------------------
// The tensor cores sum 128 products at a time. The ordinary cores scale each such sum and add it to
// the total, while another consumer has the tensor cores.

// The products of the two scales, for the sums that one thread holds of a block of 64 rows.
template <int Width>
class BlockFactors {
 public:
  DEVICE BlockFactors(const WarpPosition &position, u32 stage, int k_block, int block) {
    u32 tokens = StageScales::tokens(stage, k_block), weights = StageScales::weights(stage, k_block);
    along_n_ = kExchange ? tokens + lane() % 4 * 8 : weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 run = (position.first_row + 64 * block) / kScaleRun;
      u32 weight = kGated ? 2 * run + half : run;
      of_row_[half] = smem_at<float>(kExchange ? weights + 4 * weight
                                               : tokens + 4 * position.row(block, half));
    }
    if (kEarly) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) of_column_[run] = load_columns(run);
    }
  }

  // Few scales along n are read before the products start, which hides their latency.
  static constexpr int kRun = kExchange ? 8 : kScaleRun, kRuns = Width / kRun;
  static constexpr bool kEarly = !kExchange || kTileN <= kMostEarlyTokens;

  DEVICE void accumulate(BlockSums &sums, const BlockSums &partial) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float2 columns = kEarly ? of_column_[run] : load_columns(run);
#pragma unroll
      for (int i = run * kRun / 2; i < (run + 1) * kRun / 2; ++i) {
        sums[i] = fmaf(partial[i], of_row_[i / 2 % 2] * (i % 2 ? columns.y : columns.x), sums[i]);
      }
    }
  }

 private:
  DEVICE float2 load_columns(int run) const {
    if (kExchange) return smem_at<float2>(along_n_ + 32 * run);
    float scale = smem_at<float>(along_n_ + 4 * run);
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
      BlockFactors<Width> factors(position, pipeline.stage, k_block, block);
      mma_fence();
#pragma unroll
      for (int k = 0; k < 128; k += kMmaK) {
        multiply_slice<Width>(partial, position, pipeline, block, 128 * k_block + k, k);
      }
      mma_commit();
      mma_wait<0>();
      fence_registers<Width>(partial);
      bool last = part + 1 == kParts;
      if (last && factors.kEarly) __syncwarp(), pipeline.release();
      factors.accumulate(sums[block], partial);
      if (last && !factors.kEarly) __syncwarp(), pipeline.release();
    }
  }
  position.hand_over_mainloop();
}
