// ---- Epilogue: scales, alpha, bias and C -------------------------------------------------------
// A warp's sums are fragments of 16 by 8, as both wgmma and mma.sync leave them: a thread holds two
// neighbours along n for each of two rows 8 apart. It has T::kBlocks rows of fragments, and
// Position::row(block, half) says where in the tile each of its rows lies.

// Of the element at (m, n), in C or D.
template <class T>
DEVICE long long output_index(const WorkTile<T> &tile, int m, int n, long long ld,
                              long long stride) {
  return (T::kGrouped ? 0 : tile.plane * stride) + (T::kExchange ? n * ld + m : m * ld + n);
}

// The row of the weights at m. Gated ones alternate in a tile between 8 of the gate and 8 of up.
template <class T>
DEVICE int weight_row(int m, int extent) {
  int output = m / 16 * 8 + m % 8, up = m / 8 % 2;
  return !T::kGated ? m : T::kInterleaved ? 2 * output + up : up * (extent / 2) + output;
}

// Made before the main loop, which hides the latency of its loads. A thread keeps the factors of
// its own rows; those along n are spread over the warp's lanes, and fetched by shuffles.
// Without `AppliesAlpha`, the sums already include it.
template <class T, class Position, bool AppliesAlpha = true>
class LinearEpilogue {
 public:
  using Params = typename T::Params;
  using Sum = typename T::Sum;
  using Output = typename T::Output;

  DEVICE LinearEpilogue(const Params &params, const Position &position, const WorkTile<T> &tile)
      : params_(params), position_(position), tile_(tile) {
    int expert = T::kGrouped ? tile.plane : 0;
    const Output *bias = static_cast<const Output *>(params.bias) +
                         (long long)expert * (T::kExchange ? params.extent_m : params.extent_n);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      int row = min(int(tile.m + position.row(i / 2, i % 2)), params.extent_m - 1);
      row = weight_row<T>(row, params.extent_m);
      if constexpr (T::kHasScales) scale_m_[i] = *params.scales_m.of(expert, row);
      if (T::kHasBias && T::kExchange) bias_m_[i] = bias[row];
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int row = min(int(tile.n + 32 * i + lane()), params.extent_n - 1);
      if constexpr (T::kHasScales) {
        scale_n_[i] = *params.scales_n.of(expert, T::kGathers ? params.gather.token_of(row) : row);
      }
      if (T::kHasBias && !T::kExchange) bias_n_[i] = bias[row];
    }
  }

  // Turns one column of fragments from sums into outputs. The whole warp must call it.
  DEVICE void apply(Sum (&sums)[T::kBlocks][T::kTileN / 2], int fragment) const {
#pragma unroll
    for (int neighbour = 0; neighbour < 2; ++neighbour) {
      u32 column = 8 * fragment + lane() % 4 * 2 + neighbour;
      Sum factor = AppliesAlpha ? Sum(params_.alpha) : 1, bias = 0;
      if (T::kHasScales) factor *= __shfl_sync(~0u, scale_n_[fragment / 4], column % 32);
      if (T::kHasBias && !T::kExchange) {
        bias = __shfl_sync(~0u, widen(bias_n_[fragment / 4]), column % 32);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Sum &sum = sums[i / 2][4 * fragment + i % 2 * 2 + neighbour];
        sum *= factor;
        if (T::kHasScales) sum *= scale_m_[i];
        if (T::kHasBias) sum += T::kExchange ? widen(bias_m_[i]) : bias;
        int m = tile_.m + position_.row(i / 2, i % 2), n = tile_.n + column;
        if (T::kHasSource && m < tile_.m_end && n < tile_.n_end) {
          long long index = output_index(tile_, m, n, params_.ldc, params_.stride_c);
          sum += Sum(params_.beta) * widen(static_cast<const Output *>(params_.c)[index]);
        }
      }
    }
  }

 private:
  static constexpr int kRows = 2 * T::kBlocks, kPerLane = (T::kTileN + 31) / 32;
  const Params &params_;
  const Position &position_;
  const WorkTile<T> &tile_;
  float scale_m_[kRows], scale_n_[kPerLane];
  Output bias_m_[kRows], bias_n_[kPerLane];
};
