// ---- Consumers ---------------------------------------------------------------------------------

// A consumer warpgroup multiplies kBlocks blocks of 64 rows of P by all of Q. For each octet of
// Q's rows a thread holds four sums: two neighbours in Q, for each of two rows of P 8 apart.
constexpr int kOctets = kTileQ / 8;
using Block = Sum[4 * kOctets];
using Sums = Block[kBlocks];

DEVICE void clear(Sums &sums) {
#pragma unroll
  for (int i = 0; i < kBlocks * 4 * kOctets; ++i) sums[i / (4 * kOctets)][i % (4 * kOctets)] = 0;
}

// Where a consumer warp sits in the tile.
struct Seat {
  u32 warpgroup, warp, first_row;

  DEVICE explicit Seat(u32 block_warp)
      : warpgroup(kConsumers > 1 ? block_warp / 4 : 0), warp(block_warp % 4),
        first_row(kPingPong ? 0 : warpgroup * 64 * kBlocks) {}

  DEVICE u32 row(int block, int half) const {
    return first_row + 64 * block + 16 * warp + 8 * half + lane() / 4;
  }

  // In ping-pong the consumers take alternate tiles, and one multiplies while the other stores.
  // They must take turns, since a barrier's parity cannot tell one lap of the ring from the next.
  DEVICE void await_turn(u32 tile_number) const {
    if (kPingPong && tile_number) barrier_wait(Ring::turn(warpgroup), (tile_number - 1) / 2 % 2);
  }

  DEVICE void pass_turn() const {
    if (kPingPong && lane() == 0) barrier_arrive(Ring::turn(warpgroup ^ 1));
  }
};
