// ---- Main loop: fp8 with a scale for each 128 of k ---------------------------------------------
// The tensor cores sum 128 products at a time. The ordinary cores scale each such sum and add it to
// the total, while another consumer has the tensor cores. Making the consumers alternate by
// barriers gained at most 2%. With the tokens on the n side, each sum takes half a multiplication
// more, which costs large tiles a quarter of their speed.

// The scales of the sums that one thread holds of a block of 64 rows.
template <int Width>
class BlockFactors {
 public:
  // Columns share a scale in runs. Those that fit in registers are read while the products run.
  static constexpr int kRun = kExchange ? 8 : kScaleRun, kRuns = Width / kRun;
  static constexpr int kEarlyRuns = !kExchange || Width <= kEarlyTokens ? kRuns : kEarlyTokens / 8;

  DEVICE BlockFactors(const WarpPosition &position, u32 stage, int k_block, int block) {
    u32 tokens = StageScales::tokens(stage, k_block),
        weights = StageScales::weights(stage, k_block);
    along_n_ = kExchange ? tokens + lane() % 4 * 8 : weights;
    if (kExchange) {
      u32 run = weights + 4 * StageScales::kPerRun * (position.first_row / 64 + block);
      of_row_[0] = load_scale(run), of_row_[1] = kGated ? load_scale(run + 4) : of_row_[0];
    } else {
      u32 row = tokens + 4 * position.row(0, 0) + 4 * kBlockStride * block;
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
      for (int i = 0; i < kRun / 2; ++i) {
        float &sum = sums[run * kRun / 2 + i], column = i % 2 ? columns.y : columns.x;
        sum = fmaf(partial[run * kRun / 2 + i], of_row_[i / 2 % 2] * column, sum);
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

// For the consumer's first `Blocks` blocks. Those beyond an expert's last row are left out.
template <int Width, int Blocks = kBlocks>
DEVICE void multiply_width(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                           PipelineState &pipeline) {
  if constexpr (kSkipsBlocks && Blocks > 1) {
    if (tile.m + position.first_row + kBlockStride * (Blocks - 1) >= tile.m_end) {
      return multiply_width<Width, Blocks - 1>(sums, position, tile, pipeline);
    }
  }
  constexpr int kParts = kTileK / 128 * Blocks;
  clear(sums);
  BlockSums partial = {};  // undefined, it would make ptxas serialise the products of some widths
  fence_registers<Width>(partial);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
    pipeline.wait_full();
    Descriptors descriptors(position, pipeline);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      int k_block = part / Blocks, block = part % Blocks;
      mma_fence();
#pragma unroll
      for (int k = 0; k < 128; k += kMmaK) {
        multiply_slice<Width>(partial, descriptors, block, 128 * k_block + k, k);
      }
      mma_commit();
      BlockFactors<Width> factors(position, pipeline.stage, k_block, block);
      bool last = part + 1 == kParts, all_read = factors.kEarlyRuns == factors.kRuns;
      mma_wait<0>();
      fence_registers<Width>(partial);
      if (last && all_read) __syncwarp(), pipeline.release();
      factors.accumulate(sums[block], partial);
      if (last && !all_read) __syncwarp(), pipeline.release();
    }
  }
  position.hand_over_mainloop();
}
