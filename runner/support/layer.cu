
// ---------------------------------------------------------------------------------------------
// The steps around a whole expert layer's two products, in f64. This file follows kernels.cu.
// With `rounded_to` other than f64, they round where an unfused layer stores a result.

__device__ double rounded(double value, int type) {
  u64 cell;
  store(&cell, 0, type, value);
  return load(&cell, 0, type);
}

struct PrepareRows {
  const void *source;
  const int *sources;  // the source's row for each row, or null for the same
  double *rows;
  i64 count, width, group;
  int source_type, rounded_to, quantizes;
};

// Widens rows; or quantizes each group of them to e4m3, and back. A warp takes one group.
extern "C" __global__ void prepare_rows(PrepareRows p) {
  i64 across = (p.width + p.group - 1) / p.group;
  for (i64 group = first_index() / 32; group < p.count * across; group += index_step() / 32) {
    i64 row = group / across, begin = group % across * p.group, end = min(begin + p.group, p.width);
    auto value = [&](i64 column) {
      i64 index = (p.sources ? p.sources[row] : row) * p.width + column;
      return rounded(load(p.source, index, p.source_type), p.rounded_to);
    };
    double scale = 1e-10;
    for (i64 i = begin + threadIdx.x % 32; i < end; i += 32) scale = fmax(scale, fabs(value(i)));
    for (int step = 1; step < 32; step *= 2) scale = fmax(scale, __shfl_xor_sync(~0u, scale, step));
    scale /= 448;
    for (i64 i = begin + threadIdx.x % 32; i < end; i += 32) {
      p.rows[row * p.width + i] = p.quantizes ? scale * rounded(value(i) / scale, kE4M3) : value(i);
    }
  }
}

enum Activation { kSilu, kGelu, kGeluTanh, kSwigluOai };

struct Activate {
  const double *products;  // [rows, 2 * width]
  double *activated;
  i64 rows, width;
  int activation, rounded_to;
};

extern "C" __global__ void activate(Activate a) {
  bool interleaved = a.activation == kSwigluOai;
  for (i64 i = first_index(); i < a.rows * a.width; i += index_step()) {
    i64 at = interleaved ? 2 * i : i + i / a.width * a.width;
    double gate = rounded(a.products[at], a.rounded_to);
    double up = rounded(a.products[at + (interleaved ? 1 : a.width)], a.rounded_to);
    if (a.activation == kSilu) gate /= 1 + exp(-gate);
    if (a.activation == kGelu) gate *= (1 + erf(gate / sqrt(2.0))) / 2;
    if (a.activation == kGeluTanh) {
      gate *= (1 + tanh(0.7978845608028654 * (gate + 0.044715 * gate * gate * gate))) / 2;
    }
    if (a.activation == kSwigluOai) {
      gate = fmin(gate, 7.0), up = fmax(fmin(up, 7.0), -7.0) + 1;
      gate /= 1 + exp(-1.702 * gate);
    }
    a.activated[i] = gate * up;
  }
}

struct Combine {
  const double *products;  // [rows, hidden]
  const int *rows;         // of each slot, or -1
  const float *weights;
  double *d;
  i64 tokens, hidden, top_k;
  int rounded_to;
};

extern "C" __global__ void combine(Combine c) {
  for (i64 i = first_index(); i < c.tokens * c.hidden; i += index_step()) {
    double sum = 0;
    for (i64 slot = i / c.hidden * c.top_k, end = slot + c.top_k; slot < end; ++slot) {
      if (c.rows[slot] < 0) continue;
      sum += c.weights[slot] * rounded(c.products[c.rows[slot] * c.hidden + i % c.hidden], c.rounded_to);
    }
    c.d[i] = rounded(sum, c.rounded_to);
  }
}
