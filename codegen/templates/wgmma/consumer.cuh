// ---- Consumers ---------------------------------------------------------------------------------

// A consumer warpgroup multiplies kBlocks blocks of 64 rows of mma_a by all of mma_b. For each
// fragment, 8 columns wide, a thread holds four sums: two neighbours in each of two rows 8 apart.
constexpr int kFragments = kTileN / 8;
using BlockSums = Sum[4 * kFragments];
using Accumulators = BlockSums[kBlocks];

DEVICE void clear(Accumulators &sums) {
#pragma unroll
  for (int i = 0; i < kBlocks * 4 * kFragments; ++i)
    sums[i / (4 * kFragments)][i % (4 * kFragments)] = 0;
}

// Where blocks may be skipped, the consumers' alternate, so that a short tile is shared evenly.
constexpr int kBlockStride = kSkipsBlocks && !kPingPong ? 64 * kConsumers : 64;

// Where a consumer warp sits in the tile.
struct WarpPosition {
  static constexpr u32 k_part = 0;  // every warp takes all of a stage's k
  u32 warpgroup, warp, first_row;

  DEVICE explicit WarpPosition(u32 block_warp)
      : warpgroup(kConsumers > 1 ? block_warp / 4 : 0), warp(block_warp % 4),
        first_row(kPingPong ? 0 : warpgroup * 64 * (kSkipsBlocks ? 1 : kBlocks)) {}

  DEVICE u32 row(int block, int half) const {
    return first_row + kBlockStride * block + 16 * warp + 8 * half + lane() / 4;
  }

  // In ping-pong the consumers take alternate tiles, and one multiplies while the other stores.
  // Their main loops must not overlap: a barrier's parity cannot tell one pass over the stages
  // from the next.
  DEVICE void wait_for_mainloop(u32 tile_number) const {
    if (kPingPong && tile_number)
      barrier_wait(PipelineState::order(warpgroup), (tile_number - 1) / 2 % 2);
  }

  DEVICE void hand_over_mainloop() const {
    if (kPingPong && lane() == 0) barrier_arrive(PipelineState::order(warpgroup ^ 1));
  }
};
