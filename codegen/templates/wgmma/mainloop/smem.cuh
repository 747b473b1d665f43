// ---- Main loop: wgmma reads both operands from shared memory -----------------------------------

// Masks a consumer's own rows of the triangle in place, 8 elements at a time.
DEVICE void mask_stage(const WarpPosition &position, u32 stage, int tile_row, int k) {
  constexpr u32 kRows = 64 * kBlocks, kAlong = (kMmaAKMajor ? kTileK : kRows) / 8;
#pragma unroll 2
  for (u32 first = 0; first < kRows * kTileK / 8; first += 128) {
    u32 index = first + threadIdx.x % 128;
    u32 along = index % kAlong * 8, across = index / kAlong;
    u32 row = position.first_row + (kMmaAKMajor ? across : along),
        depth = kMmaAKMajor ? along : across;
    union {
      uint4 whole;
      u16 parts[8];
    } vector = {smem_at<uint4>(stage + MmaATile::offset(row, depth))};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      vector.parts[e] = masked(vector.parts[e], tile_row + row + (kMmaAKMajor ? 0 : e),
                               k + depth + (kMmaAKMajor ? e : 0), kOneBits);
    }
    smem_at<uint4>(stage + MmaATile::offset(row, depth)) = vector.whole;
  }
  finish_stage_accesses();
  warpgroup_sync(position.warpgroup);
}

// One step's products are in flight while the next step's are issued. Unrolling or reordering
// gained about 1% at most; so did releasing a stage sooner, which costs a lone consumer up to 22%.
template <int Width>
DEVICE void multiply_overlapped(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                                PipelineState &pipeline) {
  // With undefined sums where the widths' loops meet, ptxas would serialise every wgmma.
  if (kWidths > 1) {
    clear(sums);
#pragma unroll
    for (BlockSums &block : sums) fence_registers(block);
  }
  PipelineState previous = pipeline;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    pipeline.wait_full();
    if (meets_diagonal(tile.m + position.first_row, 64 * kBlocks, tile.k(step))) {
      mask_stage(position, pipeline.mma_a(), tile.m, tile.k(step));
    }
    mma_fence();
#pragma unroll
    for (int i = 0; i < kBlocks * kTileK / kMmaK; ++i) {  // neighbours go to different sums
      int block = i % kBlocks, k = i / kBlocks * kMmaK;
      multiply_slice<Width>(sums[block], {position, pipeline}, block, k, step || k);
    }
    mma_commit();
    mma_wait<1>();
    if (step) previous.release();
    previous = pipeline;
    pipeline.advance();
  }
  position.hand_over_mainloop();
  mma_wait<0>();
  previous.release();
#pragma unroll
  for (BlockSums &block : sums) fence_registers(block);
}

// The tensor cores keep only about 14 bits of an fp8 sum, so each step's is added in f32.
template <int Width>
DEVICE void multiply_promoted(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                              PipelineState &pipeline) {
  clear(sums);
  BlockSums partial = {};  // undefined, it would make ptxas serialise the products of some widths
  fence_registers<Width>(partial);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
    pipeline.wait_full();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      mma_fence();
#pragma unroll
      for (int k = 0; k < kTileK; k += kMmaK) {
        multiply_slice<Width>(partial, {position, pipeline}, block, k, k);
      }
      promote<Width>(sums, block, partial, pipeline);
    }
  }
  position.hand_over_mainloop();
}

template <int Width>
DEVICE void multiply_width(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                           PipelineState &pipeline) {
  if constexpr (kPromotes) {
    multiply_promoted<Width>(sums, position, tile, pipeline);
  } else {
    multiply_overlapped<Width>(sums, position, tile, pipeline);
  }
}
