// ---- Warps -------------------------------------------------------------------------------------

// A warp multiplies kBlocks blocks of 16 rows of mma_a by kFragments fragments of 8 rows of mma_b,
// over kWarpK of each stage's k. The warps' blocks alternate.
constexpr int kFragments = kWarpN / 8, kBlockStride = 16 * kWarpsM, kWarpSteps = kWarpK / 16;
using Accumulators = Sum[kBlocks][4 * kFragments];

// Where a warp sits in the tile.
struct WarpPosition {
  static constexpr u32 first_row = 0;
  u32 warp, first_column, k_part;  // `warp` counts along m

  DEVICE WarpPosition()
      : warp(threadIdx.x / 32 % kWarpsM),
        first_column(threadIdx.x / 32 / kWarpsM % kWarpsN * kWarpN),
        k_part(threadIdx.x / 32 / (kWarpsM * kWarpsN) % kWarpsK) {}

  DEVICE u32 row(int block, int half) const {
    return kBlockStride * block + 16 * warp + 8 * half + lane() / 4;
  }

  // The epilogue sees the warp's columns as a tile of their own.
  DEVICE Tile part_of(const BlockTile &tile) const {
    return {tile.m, int(tile.n + first_column), tile.m_end, tile.n_end, kWarpN, tile.plane};
  }
};
