// ---- Main loop: f32 as three tf32 products -----------------------------------------------------
// x = big + small, each a tf32, and small * small is left out. mma_a is split in registers. mma_b
// must be k-major in shared memory, so a kernel of its own splits it beforehand.

{% include "common/split_tf32.cuh" %}

DEVICE void split_mma_b(const SplitParameters &job) {
  __shared__ float tile[kSplitTile][kSplitTile + 1];
  u32 across = ceil_div(job.k, kSplitTile), down = ceil_div(job.extent, kSplitTile);
  u32 k0 = blockIdx.x % across * kSplitTile, row0 = blockIdx.x / across % down * kSplitTile;
  long long batch = blockIdx.x / across / down, plane = job.extent * job.ld;
  constexpr u32 kLines = kSplitThreads / kSplitTile;
  u32 along = threadIdx.x % kSplitTile, line = threadIdx.x / kSplitTile;
  float values[kSplitTile / kLines];
  bool k_major = job.k_stride == 1;
#pragma unroll
  for (u32 i = 0; i < kSplitTile / kLines; ++i) {
    u32 other = line + i * kLines;
    u32 row = row0 + (k_major ? other : along), k = k0 + (k_major ? along : other);
    long long index = batch * job.batch_stride + row * job.row_stride + k * job.k_stride;
    values[i] = row < job.extent && k < job.k ? job.source[index] : 0;
  }
#pragma unroll
  for (u32 i = 0; i < kSplitTile / kLines; ++i) {
    (k_major ? tile[line + i * kLines][along] : tile[along][line + i * kLines]) = values[i];
  }
  __syncthreads();
#pragma unroll
  for (u32 row = line; row < kSplitTile; row += kLines) {
    if (row0 + row >= job.extent || k0 + along >= job.k) continue;
    float *to = job.parts + 2 * batch * plane + (row0 + row) * job.ld + k0 + along;
    auto [big, small] = split_tf32(tile[row][along]);
    to[0] = __uint_as_float(big), to[plane] = __uint_as_float(small);
  }
}

DEVICE void multiply(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                     PipelineState &pipeline) {
  constexpr int kSlices = kTileK / kMmaK;
  clear(sums);
  BlockSums partial;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
    pipeline.wait_full();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float values[kSlices][4];
      auto row = [&](int i) { return position.row(block, i % 2); };
      auto depth = [&](int i) { return i / 4 * kMmaK + i % 4 / 2 * 4 + lane() % 4; };
#pragma unroll
      for (int i = 0; i < 4 * kSlices; ++i) {
        values[i / 4][i % 4] =
            smem_at<float>(pipeline.mma_a() + MmaATile::offset(row(i), depth(i)));
      }
      if (meets_diagonal(tile.m + position.first_row + 64 * block, 64, tile.k(step))) {
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) {
          float &value = values[i / 4][i % 4];
          value = masked(value, tile.m + row(i), tile.k(step) + depth(i), 1.0f);
        }
      }
      u32 big[kSlices][4], small[kSlices][4];
#pragma unroll
      for (int i = 0; i < 4 * kSlices; ++i) {
        Tf32Parts parts = split_tf32(values[i / 4][i % 4]);
        big[i / 4][i % 4] = parts.big, small[i / 4][i % 4] = parts.small;
        asm volatile("" : "+r"(big[i / 4][i % 4]), "+r"(small[i / 4][i % 4]));
      }
      if (block + 1 == kBlocks) finish_stage_accesses();

      // The tensor cores round sums towards zero. So the small terms go first, and each step's
      // sum is added to the total by the ordinary cores.
      u64 b = MmaBTile::descriptor(pipeline.mma_b());
      mma_fence();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        u64 b_big = b + MmaBTile::offset(0, slice * kMmaK) / 16;
        mma<kTileN>(partial, small[slice], b_big, slice);
        mma<kTileN>(partial, big[slice], b_big + MmaBTile::kBytes / 16, true);
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        mma<kTileN>(partial, big[slice], b + MmaBTile::offset(0, slice * kMmaK) / 16, true);
      }
      promote<kTileN>(sums, block, partial, pipeline);
    }
  }
  position.hand_over_mainloop();
}
