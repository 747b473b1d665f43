// ---- Main loop: wgmma reads both operands from shared memory -----------------------------------

// Masks a consumer's own rows of the triangle in place, 8 elements at a time.
DEVICE void mask_stage(const Seat &seat, u32 stage, int tile_row, int k) {
  constexpr u32 kRows = 64 * kBlocks, kAlong = (kPKMajor ? kTileK : kRows) / 8;
#pragma unroll 2
  for (u32 first = 0; first < kRows * kTileK / 8; first += 128) {
    u32 index = first + threadIdx.x % 128;
    u32 along = index % kAlong * 8, across = index / kAlong;
    u32 row = seat.first_row + (kPKMajor ? across : along), depth = kPKMajor ? along : across;
    union {
      uint4 whole;
      u16 parts[8];
    } vector = {smem_at<uint4>(stage + TileP::offset(row, depth))};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      vector.parts[e] = masked(vector.parts[e], tile_row + row + (kPKMajor ? 0 : e),
                               k + depth + (kPKMajor ? e : 0), kOneBits);
    }
    smem_at<uint4>(stage + TileP::offset(row, depth)) = vector.whole;
  }
  finish_stage_accesses();
  warpgroup_sync(seat.warpgroup);
}

// One instruction: a block of P's rows by Q, for the 32 bytes from `k` on.
template <int Width>
DEVICE void multiply_slice(Block &sums, const Seat &seat, const Ring &ring, int block, int k, bool adds) {
  // Rows start at multiples of 64, so descriptors differ by constants, in units of 16 bytes.
  u64 p = TileP::descriptor(ring.p() + seat.first_row / 64 * TileP::offset(64, 0));
  u64 q = TileQ::descriptor(ring.q());
  mma<Width>(sums, p + TileP::offset(64 * block, k) / 16, q + TileQ::offset(0, k) / 16, adds || k);
}

// One step's products are in flight while the next step's are issued.
template <int Width>
DEVICE void multiply_overlapped(Sums &sums, const Seat &seat, const Tile &tile, Ring &ring) {
  // With undefined sums where the widths' loops meet, ptxas would serialise every wgmma.
  if (kWidths > 1) {
    clear(sums);
#pragma unroll
    for (Block &block : sums) settle(block);
  }
  Ring previous = ring;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    ring.wait_full();
    if (meets_diagonal(tile.p + seat.first_row, 64 * kBlocks, tile.k(step))) {
      mask_stage(seat, ring.p(), tile.p, tile.k(step));
    }
    mma_fence();
#pragma unroll
    for (int i = 0; i < kBlocks * kTileK / kMmaK; ++i) {  // neighbours go to different sums
      multiply_slice<Width>(sums[i % kBlocks], seat, ring, i % kBlocks, i / kBlocks * kMmaK, step);
    }
    mma_commit();
    mma_wait<1>();
    if (step) previous.release();
    previous = ring;
    ring.advance();
  }
  seat.pass_turn();
  mma_wait<0>();
  previous.release();
#pragma unroll
  for (Block &block : sums) settle(block);
}

// The tensor cores keep only about 14 bits of an fp8 sum, so each step's is added in f32.
template <int Width>
DEVICE void multiply_promoted(Sums &sums, const Seat &seat, const Tile &tile, Ring &ring) {
  clear(sums);
  Block partial;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, ring.advance()) {
    ring.wait_full();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      mma_fence();
#pragma unroll
      for (int k = 0; k < kTileK; k += kMmaK) multiply_slice<Width>(partial, seat, ring, block, k, false);
      promote<Width>(sums, block, partial, ring);
    }
  }
  seat.pass_turn();
}

// The instruction's width is part of its opcode, so each width has a loop of its own.
template <int Width = kTileQ>
DEVICE void multiply(Sums &sums, const Seat &seat, const Tile &tile, Ring &ring) {
  if constexpr (Width > kWidthStep) {
    if (tile.width < Width) return multiply<Width - kWidthStep>(sums, seat, tile, ring);
  }
  if constexpr (kPromotes) {
    multiply_promoted<Width>(sums, seat, tile, ring);
  } else {
    multiply_overlapped<Width>(sums, seat, tile, ring);
  }
}
