// ---- Main loop: f64 on mma.sync, since wgmma has no doubles ------------------------------------
// A warp takes the same 16 rows of each block as it would under wgmma, so the epilogue is shared.

DEVICE void mma(double *d, double2 a_upper, double2 a_lower, double2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a_upper.x), "d"(a_lower.x), "d"(a_upper.y), "d"(a_lower.y), "d"(b.x), "d"(b.y));
}

// The first of the two neighbouring k that this lane supplies. Any order of k will do if both
// operands use it, and this one has no bank conflicts in either layout.
DEVICE u32 lane_depth(u32 slice) {
  u32 quarter = lane() % 4;
  return slice / 2 * 16 + 4 * quarter + 2 * (quarter / 2 ^ slice % 2);
}

// The pair in a row below 16, moved down by `panel` whole panels of 16 rows.
template <class Operand>
DEVICE double2 load_pair(u32 tile, u32 panel, u32 row, u32 k) {
  tile += panel * Operand::offset(16, 0);
  if (Operand::kKMajor) return smem_at<double2>(tile + Operand::offset(row, k));
  return {smem_at<double>(tile + Operand::offset(row, k)),
          smem_at<double>(tile + Operand::offset(row, k + 1))};
}

template <bool Masks>
DEVICE void multiply_step(Accumulators &sums, const WarpPosition &position,
                          const PipelineState &pipeline, int tile_row, int k) {
#pragma unroll
  for (u32 slice = 0; slice < kTileK / 8; ++slice) {
    u32 depth = lane_depth(slice);
    double2 a[kBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      double2 &pair = a[i / 2][i % 2];
      u32 panel = position.first_row / 16 + position.warp + i / 2 * 4;
      pair = load_pair<MmaATile>(pipeline.mma_a(), panel, lane() / 4 + i % 2 * 8, depth);
      if (Masks) {
        int row = tile_row + position.row(i / 2, i % 2);
        pair = {masked(pair.x, row, k + depth, 1.0), masked(pair.y, row, k + depth + 1, 1.0)};
      }
    }
#pragma unroll
    for (u32 fragment = 0; fragment < kFragments; ++fragment) {
      double2 b =
          load_pair<MmaBTile>(pipeline.mma_b(), fragment / 2, lane() / 4 + fragment % 2 * 8, depth);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        mma(&sums[block][4 * fragment], a[block][0], a[block][1], b);
      }
    }
  }
}

DEVICE void multiply(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                     PipelineState &pipeline) {
  clear(sums);
  int first = tile.m + position.first_row + 16 * position.warp, rows = 64 * (kBlocks - 1) + 16;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
    pipeline.wait_full();
    int k = tile.k(step);
    if (!meets_diagonal(first, rows, k)) {
      multiply_step<false>(sums, position, pipeline, tile.m, k);
    } else if (kKeepsLowK ? k < first + rows : k + kTileK > first) {  // else it is all zeros
      multiply_step<true>(sums, position, pipeline, tile.m, k);
    }
    finish_stage_accesses();
    pipeline.release();
  }
  position.hand_over_mainloop();
}
