// ---- Store: the gated activation ---------------------------------------------------------------
// A thread's two rows of a fragment are one output's gate and up, so D is half as wide as the
// weights.

{% include "common/activation.cuh" %}

struct Store {
  DEVICE void write(const Params &params, const WarpPosition &position, const Tile &tile,
                    const Epilogue &epilogue, Accumulators &sums) {
    int first_m = tile.m + position.first_row + 16 * position.warp, token = tile.n + lane() / 4;
    Output *corner =
        static_cast<Output *>(params.d) + token * params.ldd + first_m / 2 + lane() % 4 * 2;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (tile.n + 8 * fragment >= tile.n_end) break;
      epilogue.apply(sums, fragment);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        // From two tokens of one output to two outputs of one token.
        u32 pair = transposed(activate_fragment(&sums[block][4 * fragment]));
        if (token + 8 * fragment < tile.n_end && first_m + kBlockStride * block < tile.m_end) {
          Output *to = corner + 8 * fragment * params.ldd + kBlockStride / 2 * block;
          *reinterpret_cast<u32 *>(to) = pair;
        }
      }
    }
  }

  DEVICE void drain() const {}
};
