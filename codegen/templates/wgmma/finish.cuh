// ---- Epilogue: scales, alpha, bias and C -------------------------------------------------------

{% if config.output == "bf16" %}
DEVICE float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
{% elif config.output == "f16" %}
DEVICE float widen(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
{% else %}
DEVICE Sum widen(Output value) { return value; }
{% endif %}

{% if config.output in ("bf16", "f16") %}
union OutputPair {
  u32 whole;
  Output parts[2];
};

DEVICE OutputPair narrow(float first, float second) {
  OutputPair pair;
  asm("cvt.rn.{{ config.output }}x2.f32 %0, %1, %2;" : "=r"(pair.whole) : "f"(second), "f"(first));
  return pair;
}
{% else %}
struct alignas(2 * sizeof(Output)) OutputPair {
  Output parts[2];
};

DEVICE OutputPair narrow(Sum first, Sum second) { return {first, second}; }
{% endif %}

// Of the element for a row of P and a row of Q, in C or D.
DEVICE long long output_index(const Tile &tile, int p, int q, long long ld, long long stride) {
  return (kGrouped ? 0 : tile.plane * stride) + (kExchange ? q * ld + p : p * ld + q);
}

// Made before the main loop, which hides the latency of its loads. A thread keeps the factors of
// its own rows of P; those of Q are spread over the warp's lanes, and fetched by shuffles.
class Finisher {
 public:
  DEVICE Finisher(const Params &params, const Seat &seat, const Tile &tile)
      : params_(params), seat_(seat), tile_(tile) {
    const Output *bias = static_cast<const Output *>(params.bias);
    auto scale = [&](const float *scales, int row, int extent, bool weights) {
      long long expert = kGrouped && weights ? tile.plane : 0;
      return scales[params.scale_step ? expert * extent + row : expert];
    };
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      int row = min(int(tile.p + seat.row(i / 2, i % 2)), params.extent_p - 1);
      if (kHasScales) scale_p_[i] = scale(params.scale_p, row, params.extent_p, kExchange);
      if (kHasBias && kExchange) bias_p_[i] = bias[row];
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int row = min(int(tile.q + 32 * i + lane()), params.extent_q - 1);
      if (kHasScales) scale_q_[i] = scale(params.scale_q, row, params.extent_q, !kExchange);
      if (kHasBias && !kExchange) bias_q_[i] = bias[row];
    }
  }

  // Turns one octet's sums into outputs. The whole warp must call it.
  DEVICE void apply(Sums &sums, int octet) const {
#pragma unroll
    for (int neighbour = 0; neighbour < 2; ++neighbour) {
      u32 column = 8 * octet + lane() % 4 * 2 + neighbour;
      Sum factor = Sum(params_.alpha), bias = 0;
      if (kHasScales) factor *= __shfl_sync(~0u, scale_q_[octet / 4], column % 32);
      if (kHasBias && !kExchange) bias = __shfl_sync(~0u, widen(bias_q_[octet / 4]), column % 32);
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        Sum &sum = sums[i / 2][4 * octet + i % 2 * 2 + neighbour];
        sum *= factor;
        if (kHasScales) sum *= scale_p_[i];
        if (kHasBias) sum += kExchange ? widen(bias_p_[i]) : bias;
        int p = tile_.p + seat_.row(i / 2, i % 2), q = tile_.q + column;
        if (kHasSource && p < tile_.p_end && q < tile_.q_end) {
          long long index = output_index(tile_, p, q, params_.ldc, params_.stride_c);
          sum += Sum(params_.beta) * widen(static_cast<const Output *>(params_.c)[index]);
        }
      }
    }
  }

 private:
  static constexpr int kPerLane = (kTileQ + 31) / 32;
  const Params &params_;
  const Seat &seat_;
  const Tile &tile_;
  float scale_p_[2 * kBlocks], scale_q_[kPerLane];
  Output bias_p_[2 * kBlocks], bias_q_[kPerLane];
};
