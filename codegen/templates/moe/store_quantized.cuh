// ---- Store: the gated activation, quantized ----------------------------------------------------
// A token's 128 activations under one scale come from 256 rows of weights: one tile, or those of a
// cluster of two. The warps pool their largest magnitudes in shared memory, and pass the bytes
// through it too, so that rows leave in whole sectors. The activations are first rounded to 16
// bits, which gives the same bits as the separate kernel does.

{% include "common/activation.cuh" %}

class Store {
 public:
  static DEVICE void init() {
#pragma unroll
    for (u32 i = 0; i < (kPingPong ? 4 : 2); ++i) barrier_init(PipelineState::maxima(i), 1);
    fence_barrier_init();
  }

  DEVICE void write(const Params &params, const WarpPosition &position, const Tile &tile,
                    const Epilogue &epilogue, Accumulators &sums) {
    u32 team = kPingPong ? position.warpgroup : 0;
    u32 warp = position.warp + (kPingPong ? 0 : 4 * position.warpgroup);
    u32 scratch = smem_base() + kScratchAt + team * kTeamBytes;
    auto maxima = [&](u32 of_warp, int span) -> u32 & {
      return smem_at<u32>(scratch + kMaximaAt + (of_warp * kSpans + span) * 128 + 4 * lane());
    };

    Activations pairs = {};
    activate_all(pairs, position, tile, epilogue, sums);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) maxima(warp, span) = largest_in_warp(pairs, span);
    sync_team(team);  // the last tile's bytes have been read, too

    u32 largest[kSpans] = {};
#pragma unroll
    for (int i = 0; i < kSpans * kWarps; ++i)
      largest[i / kWarps] = __vmaxu2(largest[i / kWarps], maxima(i % kWarps, i / kWarps));
    if (kPaired) exchange(largest, scratch + kReceivedAt, team, warp);

#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      int token = tile.n + 64 * span + 2 * lane();
      if (tile.n + 64 * span >= tile.n_end) break;
      float inverses[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float scale = shared_scale<1>(widen(Output(largest[span] >> 16 * i)));
        inverses[i] = 1 / scale;
        if (warp == span && tile.m % 256 == 0 && tile.m < tile.m_end && token + i < tile.n_end)
          params.scales_d[(long long)(tile.m / 256) * params.extent_n + token + i] = scale;
      }
      stage_bytes(scratch, position, tile, pairs, span, inverses);
    }
    sync_team(team);  // the maxima have been read, too
    send_rows(params, tile, scratch, 32 * warp + lane());
  }

  DEVICE void drain() const {}

 private:
  // A team is the warps that share a tile. A span is 64 tokens, two for each lane.
  static constexpr int kWarps = kPingPong ? 4 : 4 * kConsumers, kSpans = (kTileN + 63) / 64;
  static constexpr bool kPaired = kTileM < 256;
  static constexpr u32 kRowBytes = kTileM / 2, kPitch = kRowBytes + 16;  // against bank conflicts
  static constexpr u32 kMaximaAt = kTileN * kPitch, kReceivedAt = kMaximaAt + kWarps * kSpans * 128;
  static constexpr u32 kTeamBytes = kReceivedAt + kPaired * 2 * kSpans * 128;
  static_assert(kScratchAt + (kPingPong ? 2 : 1) * kTeamBytes == kBarriersAt);
  static_assert(kBlockScales && (!kPaired || (kTileM == 128 && kCluster == 2)));

  using Activations = u32[kFragments][kBlocks];  // each is one output of two tokens

  static DEVICE void sync_team(u32 team) {
    asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(32 * kWarps) : "memory");
  }

  // Rows beyond the weights' end stay zero: their bias would otherwise count towards the scale.
  static DEVICE void activate_all(Activations &pairs, const WarpPosition &position,
                                  const Tile &tile, const Epilogue &epilogue, Accumulators &sums) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (tile.n + 8 * fragment >= tile.n_end) break;
      epilogue.apply(sums, fragment);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        u32 pair = activate_fragment(&sums[block][4 * fragment]);
        pairs[fragment][block] = !kHasBias || tile.m + position.row(block, 0) < tile.m_end ? pair : 0;
      }
    }
  }

  // Of the lane's two tokens of a span. Magnitudes are ordered as their bits are. At each step a
  // lane keeps half of its fragments and gives the others away, so seven shuffles do for eight.
  static DEVICE u32 largest_in_warp(const Activations &pairs, int span) {
    u32 largest[8] = {};
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      if (8 * span + i % 8 < kFragments)
        largest[i % 8] = __vmaxu2(largest[i % 8], pairs[8 * span + i % 8][i / 8] & 0x7FFF7FFF);
    }
#pragma unroll
    for (int half = 4; half; half /= 2) {
      bool upper = lane() & 4 * half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        u32 low = largest[i], high = largest[i + half];
        largest[i] = __vmaxu2(upper ? high : low, __shfl_xor_sync(~0u, upper ? low : high, 4 * half));
      }
    }
    return largest[0];
  }

  // With the cluster's other block. Tiles alternate between two slots and barriers: a block sends
  // only once all its warps have read what came for the tile before, so neither is overtaken.
  DEVICE void exchange(u32 (&largest)[kSpans], u32 slots, u32 team, u32 warp) {
    u32 barrier = PipelineState::maxima(2 * team + tiles_ % 2), other = Cluster::rank() ^ 1;
    u32 slot = slots + tiles_ % 2 * kSpans * 128 + 4 * lane();
    if (warp == 0) {
      if (lane() == 0) barrier_expect(barrier, kSpans * 128);
#pragma unroll
      for (int span = 0; span < kSpans; ++span)
        send_word(in_block(slot + 128 * span, other), largest[span], in_block(barrier, other));
    }
    barrier_wait(barrier, tiles_++ / 2 % 2);
    acquire_from_cluster();
#pragma unroll
    for (int span = 0; span < kSpans; ++span)
      largest[span] = __vmaxu2(largest[span], smem_at<u32>(slot + 128 * span));
  }

  static DEVICE void stage_bytes(u32 rows, const WarpPosition &position, const Tile &tile,
                                 const Activations &pairs, int span, const float (&inverses)[2]) {
    u32 corner = rows + lane() % 4 * 2 * kPitch + position.first_row / 2 + 8 * position.warp + lane() / 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int fragment = 8 * span + i;
      if (fragment >= kFragments || tile.n + 8 * fragment >= tile.n_end) break;
      float first = __shfl_sync(~0u, inverses[0], 4 * i + lane() % 4);
      float second = __shfl_sync(~0u, inverses[1], 4 * i + lane() % 4);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        u32 pair = pairs[fragment][block], to = corner + 8 * fragment * kPitch + 32 * block;
        u16 bytes;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes)
            : "f"(widen(Output(pair >> 16)) * second), "f"(widen(Output(pair)) * first));
        smem_at<char>(to) = bytes, smem_at<char>(to + kPitch) = bytes >> 8;
      }
    }
  }

  static DEVICE void send_rows(const Params &params, const Tile &tile, u32 rows, u32 thread) {
    constexpr int kAcross = kRowBytes / 16, kAtOnce = 32 * kWarps / kAcross;
    int first = thread / kAcross, column = thread % kAcross * 16;
    int left = tile.m + 2 * column < tile.m_end ? tile.n_end - tile.n - first : 0;
    char *to = static_cast<char *>(params.d) + (tile.n + first) * params.ldd + tile.m / 2 + column;
#pragma unroll
    for (int row = 0; row < kTileN; row += kAtOnce) {
      if (row < left) {
        *reinterpret_cast<uint4 *>(to + row * params.ldd) =
            smem_at<uint4>(rows + (first + row) * kPitch + column);
      }
    }
  }

  u32 tiles_ = 0;
};
