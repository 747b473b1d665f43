// ---- Store: from registers ---------------------------------------------------------------------

struct Store {
  DEVICE void write(const Params &params, const WarpPosition &position, const Tile &tile,
                    const Epilogue &epilogue, Accumulators &sums) {
    int first_m = tile.m + position.row(0, 0), first_n = tile.n + lane() % 4 * 2;
    Output *corner = static_cast<Output *>(params.d) +
                     output_index(tile, first_m, first_n, params.ldd, params.stride_d);
    long long step_m = kExchange ? 1 : params.ldd, step_n = kExchange ? params.ldd : 1;
    bool pairs = !kExchange && params.ldd % 2 == 0 && u64(corner) % sizeof(OutputPair) == 0;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (tile.n + 8 * fragment >= tile.n_end) break;
      if (kSplitK > 1 && fragment % kSplitK != Cluster::rank()) continue;  // another block has it
      epilogue.apply(sums, fragment);
      int left = tile.n_end - first_n - 8 * fragment;
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        int down = i / 2 * kBlockStride + i % 2 * 8;
        const Sum *two = &sums[i / 2][4 * fragment + i % 2 * 2];
        OutputPair pair = OutputPair::of(two[0], two[1]);
        Output *to = corner + down * step_m + 8 * fragment * step_n;
        bool first = first_m + down < tile.m_end && left > 0, second = first && left > 1;
        if (second && pairs) *reinterpret_cast<OutputPair *>(to) = pair;
        if (first && !(second && pairs)) to[0] = pair.parts[0];
        if (second && !pairs) to[step_n] = pair.parts[1];
      }
    }
  }

  DEVICE void drain() const {}
};
