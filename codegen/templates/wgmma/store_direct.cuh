// ---- Store: from registers ---------------------------------------------------------------------

struct Store {
  DEVICE void write(const Params &params, const Seat &seat, const Tile &tile,
                    const Finisher &finisher, Sums &sums) {
    int first_p = tile.p + seat.row(0, 0), first_q = tile.q + lane() % 4 * 2;
    Output *corner = static_cast<Output *>(params.d) +
                     output_index(tile, first_p, first_q, params.ldd, params.stride_d);
    long long step_p = kExchange ? 1 : params.ldd, step_q = kExchange ? params.ldd : 1;
    bool pairs = !kExchange && params.ldd % 2 == 0 && u64(corner) % sizeof(OutputPair) == 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (tile.q + 8 * octet >= tile.q_end) break;
      if (kSplitK > 1 && octet % kSplitK != cluster_rank()) continue;  // another block has it
      finisher.apply(sums, octet);
      int left = tile.q_end - first_q - 8 * octet;
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        int down = i / 2 * 64 + i % 2 * 8;
        const Sum *two = &sums[i / 2][4 * octet + i % 2 * 2];
        OutputPair pair = narrow(two[0], two[1]);
        Output *to = corner + down * step_p + 8 * octet * step_q;
        bool first = first_p + down < tile.p_end && left > 0, second = first && left > 1;
        if (second && pairs) *reinterpret_cast<OutputPair *>(to) = pair;
        if (first && !(second && pairs)) to[0] = pair.parts[0];
        if (second && !pairs) to[step_q] = pair.parts[1];
      }
    }
  }

  DEVICE void drain() const {}
};
