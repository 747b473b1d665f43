// ---- Store: whole sectors ----------------------------------------------------------------------
// A fragment gives a row of D only 8 outputs, which is half a sector. So neighbouring threads trade
// pairs between two such runs, and each then stores four outputs at once.

struct WideStore {
  // Where D's rows do not consist of aligned fours, it leaves the tile to `Store`.
  DEVICE void write(const Params &params, const WarpPosition &position, const Tile &tile,
                    const Epilogue &epilogue, Accumulators &sums) {
    constexpr bool kHasRuns = kExchange || (kFragments % 2 == 0 && kSplitK == 1);
    int columns = kExchange ? params.extent_m : params.extent_n;
    if (!kHasRuns || (u64(params.d) / 2 | params.ldd | params.stride_d | columns) % 4) {
      return Store().write(params, position, tile, epilogue, sums);
    }
    int row = lane() / 4, column = lane() % 2 * 8 + lane() / 2 % 2 * 4;
    int first_m = tile.m + 16 * position.warp + (kExchange ? column : row);
    int first_n = tile.n + (kExchange ? row : column);
    Output *corner = static_cast<Output *>(params.d) +
                     output_index(tile, first_m, first_n, params.ldd, params.stride_d);
    auto pair = [&](int block, int fragment, int half) {
      const Sum *two = &sums[block][4 * fragment + 2 * half];
      return OutputPair::of(two[0], two[1]).whole;
    };
    auto store = [&](int m, int n, u32 first, u32 second) {
      bool odd = lane() % 2;
      u32 traded = __shfl_xor_sync(~0u, odd ? first : second, 1);
      Output *to = corner + (kExchange ? n * params.ldd + m : m * params.ldd + n);
      if (m < tile.m_end - first_m && n < tile.n_end - first_n) {
        *reinterpret_cast<uint2 *>(to) = {odd ? traded : first, odd ? second : traded};
      }
    };
#pragma unroll
    for (int i = 0; i < kFragments; i += kExchange ? 1 : 2) {
      if (tile.n + 8 * i >= tile.n_end) break;
      if (kSplitK > 1 && i % kSplitK != Cluster::rank()) continue;  // another block has it
      int next = (i + 1) % kFragments;
      epilogue.apply(sums, i);
      if (!kExchange) epilogue.apply(sums, next);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        int m = block * kBlockStride;
        if (kExchange) {
          store(m, 8 * i, transposed(pair(block, i, 0)), transposed(pair(block, i, 1)));
        } else {
          store(m, 8 * i, pair(block, i, 0), pair(block, next, 0));
          store(m + 8, 8 * i, pair(block, i, 1), pair(block, next, 1));
        }
      }
    }
  }
};
