// The runner's own kernels: random operands, the reference product, and the comparison.
// They take the element type at run time, so one build serves every problem.
// Each structure has a twin in kernels.py. To them, a complex number is two real elements.

typedef long long i64;
typedef unsigned long long u64;

enum Type { kF16, kBF16, kF32, kF64, kS32, kS8, kE4M3, kE5M2, kU32, kU8, kE8M0 };
enum Codes { kNoCodes, kIntegerCodes, kE2M1Codes };  // what a factor's words hold

// An fp8 number's bits, shifted into an f32, are its value over a power of two.
__device__ int fp8_shift(int type) { return type == kE4M3 ? 20 : 21; }
__device__ float fp8_scale(int type) { return type == kE4M3 ? 0x1p120f : 0x1p112f; }

__device__ double load(const void *data, i64 index, int type) {
  if (type == kF64) return static_cast<const double *>(data)[index];
  if (type == kF32) return static_cast<const float *>(data)[index];
  if (type == kE8M0) {
    unsigned exponent = static_cast<const unsigned char *>(data)[index];
    return __uint_as_float(exponent == 255 ? 0x7FC00000 : exponent ? exponent << 23 : 0x400000);
  }
  if (type >= kS32) {
    if (type == kS32) return static_cast<const int *>(data)[index];
    if (type == kS8) return static_cast<const signed char *>(data)[index];
    unsigned byte = static_cast<const unsigned char *>(data)[index];
    if ((byte & 0x7F) > (type == kE4M3 ? 0x7E : 0x7B)) {  // NaN, or e5m2's infinity
      return __uint_as_float((byte & 0x80) << 24 | 0x7F800000 | (byte & 3) << 21);
    }
    return __uint_as_float((byte & 0x80) << 24 | (byte & 0x7F) << fp8_shift(type)) * fp8_scale(type);
  }
  unsigned short bits = static_cast<const unsigned short *>(data)[index];
  float value = __uint_as_float(unsigned(bits) << 16);
  if (type == kF16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ void store(void *data, i64 index, int type, double value) {
  if (type == kF64) {
    static_cast<double *>(data)[index] = value;
  } else if (type == kF32) {
    static_cast<float *>(data)[index] = float(value);
  } else if (type == kS32) {
    static_cast<int *>(data)[index] = int(value);
  } else if (type == kS8) {
    static_cast<signed char *>(data)[index] = max(-128, min(int(value), 127));
  } else if (type == kE8M0) {
    static_cast<unsigned char *>(data)[index] = (__float_as_uint(float(value)) + 0x400000) >> 23;
  } else if (type >= kE4M3) {
    unsigned bits = __float_as_uint(float(value) / fp8_scale(type)) + (1 << (fp8_shift(type) - 1));
    static_cast<unsigned char *>(data)[index] = (bits >> 24 & 0x80) | (bits >> fp8_shift(type) & 0x7F);
  } else {
    unsigned short bits = (__float_as_uint(float(value)) + 0x8000) >> 16;
    if (type == kF16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(float(value)));
    static_cast<unsigned short *>(data)[index] = bits;
  }
}

// Poison is all ones: a NaN, and not the one that arithmetic produces; or an integer's -1.
__device__ bool is_poison(const void *data, i64 index, int type) {
  if (type == kF64) return static_cast<const i64 *>(data)[index] == -1;
  if (type == kF32 || type == kS32) return static_cast<const int *>(data)[index] == -1;
  return static_cast<const short *>(data)[index] == -1;
}

__device__ i64 first_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ i64 index_step() { return i64(gridDim.x) * blockDim.x; }

enum Part { kAll, kLower, kUpper };

__device__ bool outside(int part, i64 row, i64 column) {
  return part == kLower ? column > row : part == kUpper && column < row;
}

// ---------------------------------------------------------------------------------------------

struct Fill {
  void *data;
  i64 count, set_stride, seed;
  i64 order;  // of a triangle, which is taken as row-major
  int type, part, unit;
  int dense;  // write the zeros and ones that the triangle stands for, and leave no poison
  int scales;  // write numbers between 0.5 and 1.5
  int complex, conjugate;
  double gain;
};

// Normal numbers with every bit of the significand in use. blockIdx.y is the set.
extern "C" __global__ void fill(Fill f) {
  for (i64 i = first_index(); i < f.count; i += index_step()) {
    i64 index = i + blockIdx.y * f.set_stride;
    u64 x = (index + (f.seed << 44)) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    x ^= x >> 31;
    if (f.type == kU32) static_cast<unsigned *>(f.data)[index] = x >> 32;  // eight codes
    if (f.type == kU8) static_cast<unsigned char *>(f.data)[index] = x >> 60;  // a zero point
    if (f.type == kU32 || f.type == kU8) continue;
    float radius = sqrtf(-2 * __logf(((x >> 41) + 0.5f) * 0x1p-23f));
    double value = radius * __cosf((x >> 17 & 0xFFFFFF) * (6.2831853f * 0x1p-24f));
    if (f.type == kF64) value *= 1 + unsigned(x) * 0x1.23456789abcdfp-50;
    if (f.scales) value = 0.5 + (x >> 40) * 0x1p-24;
    value *= f.gain;
    if (f.type == kS8 || f.type == kS32) value *= 48;
    bool imaginary = i & f.complex;
    if (f.conjugate && imaginary) value = -value;
    if (f.part != kAll) {
      i64 row = (i >> f.complex) / f.order, column = (i >> f.complex) % f.order;
      bool zero = outside(f.part, row, column);
      if (zero || (f.unit && row == column)) {
        if (!f.dense) continue;
        value = zero || imaginary ? 0 : 1;
      }
    }
    store(f.data, index, f.type, value);
  }
}

// ---------------------------------------------------------------------------------------------

// A complex product is a real one with n and k doubled. The left factor's x + iy is the row (x y),
// and the right factor's is the square ((x y) (-y x)).
struct Factor {
  const void *data;
  i64 outer_stride, k_stride, batch_stride;  // outer is m for the left factor and n for the right
  int part;                                  // as a matrix [outer, k]
  int unit;
  int outer_doubled, k_doubled, conjugate, type;
  const void *scales;  // or null
  i64 scale_outer_stride, scale_k_stride;
  int outer_block, k_block;  // the elements that share a scale
  int scale_type, codes;
  const unsigned char *zeros;  // of integer codes, laid out as the scales are; or null for 8
};

__device__ i64 scale_index(const Factor &f, i64 outer, i64 depth) {
  return int(outer) / f.outer_block * f.scale_outer_stride + int(depth) / f.k_block * f.scale_k_stride;
}

// One 4-bit weight, before its scale. space/weight_formats.py has the order of a row's codes.
__device__ double load_code(const Factor &f, i64 outer, i64 depth) {
  i64 word = outer * f.outer_stride + depth / 32 * 4 + depth % 8 / 2;
  int nibble = depth % 32 / 8 + depth % 2 * 4;
  unsigned bits = static_cast<const unsigned *>(f.data)[word];
  int code = bits >> 4 * nibble & 15;
  if (f.codes == kE2M1Codes) {  // E2M1_BITS in space/weight_formats.py, a hexadecimal digit each
    constexpr unsigned long long kPlaces = 0xBAED9210C543F876;
    code = 0;
    for (int bit = 0; bit < 4; ++bit) {
      int place = nibble / 4 * 16 + int(kPlaces >> 4 * (nibble % 4 * 4 + bit) & 15);
      code |= (bits >> place & 1) << bit;
    }
  }
  if (f.codes == kIntegerCodes) return code - (f.zeros ? f.zeros[scale_index(f, outer, depth)] : 8);
  int exponent = code >> 1 & 3, halves = exponent ? (2 + (code & 1)) << (exponent - 1) : code & 1;
  return (code & 8 ? -0.5 : 0.5) * halves;
}

struct Widen {
  Factor packed;
  void *weights;  // [n, k]
  i64 n, k;
  int type;
};

// Writes 4-bit weights out in 16 bits, for a baseline that cannot read them.
extern "C" __global__ void widen(Widen w) {
  for (i64 i = first_index(); i < w.n * w.k; i += index_step()) {
    const Factor &f = w.packed;
    double scale = load(f.scales, scale_index(f, i / w.k, i % w.k), f.scale_type);
    store(w.weights, i, w.type, load_code(f, i / w.k, i % w.k) * scale);
  }
}

struct Reference {
  Factor left, right;
  const void *c, *bias;
  double *d;
  double alpha, beta;
  i64 m, n, k;
  int output_type, blocks;
  int border_only;  // compute only the first row and the first column of tiles
};

// One expert's tiles would leave most of the GPU idle.
struct References {
  Reference each[12];
};

constexpr int kTile = 64, kDepth = 16;

__device__ void stage(double (&tile)[kDepth][kTile + 1], const Factor &f, i64 batch,
                      i64 outer0, i64 outers, i64 k0, i64 k) {
  for (int i = threadIdx.x; i < kTile * kDepth; i += blockDim.x) {
    int o = f.k_stride == 1 ? i / kDepth : i % kTile, d = f.k_stride == 1 ? i % kDepth : i / kTile;
    i64 outer = (outer0 + o) >> f.outer_doubled, depth = (k0 + d) >> f.k_doubled;
    double value = 0;
    if (outer0 + o < outers && k0 + d < k && !outside(f.part, outer, depth)) {
      i64 index = batch * f.batch_stride + outer * f.outer_stride + depth * f.k_stride;
      int imaginary = (o & f.outer_doubled) ^ (d & f.k_doubled);
      value = f.codes                    ? load_code(f, outer, depth)
              : f.unit && outer == depth ? !imaginary
                                         : load(f.data, (index << f.k_doubled) + imaginary, f.type);
      if (imaginary && f.conjugate != (~o & f.outer_doubled)) value = -value;
      if (f.scales) value *= load(f.scales, scale_index(f, outer, depth), f.scale_type);
    }
    tile[d][o] = value;
  }
}

// Sums in f64. For f64 operands it carries every rounding error along, doubling the precision.
template <bool Compensated>
__device__ void product(const Reference &r) {
  __shared__ double left[kDepth][kTile + 1], right[kDepth][kTile + 1];
  if (blockIdx.x >= r.blocks) return;
  i64 across = (r.n + kTile - 1) / kTile, down = (r.m + kTile - 1) / kTile;
  i64 n0 = blockIdx.x % across * kTile, m0 = blockIdx.x / across % down * kTile;
  i64 batch = blockIdx.x / across / down;
  if (r.border_only && (batch || (m0 && n0))) return;
  int x = threadIdx.x % 16, y = threadIdx.x / 16;
  double sum[4][4] = {}, lost[4][4] = {};
  for (i64 k0 = 0; k0 < r.k; k0 += kDepth) {
    auto skips = [&](const Factor &f, i64 outer0) {
      return outside(f.part, outer0 >> f.outer_doubled, (k0 + kDepth - 1) >> f.k_doubled) &&
             outside(f.part, (outer0 + kTile - 1) >> f.outer_doubled, k0 >> f.k_doubled);
    };
    if (skips(r.left, m0) || skips(r.right, n0)) continue;
    __syncthreads();
    stage(left, r.left, batch, m0, r.m, k0, r.k);
    stage(right, r.right, batch, n0, r.n, k0, r.k);
    __syncthreads();
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int e = 0; e < 16; ++e) {
        double a = left[d][y + e / 4 * 16], b = right[d][x + e % 4 * 16], &s = sum[e / 4][e % 4];
        if (Compensated) {
          double p = __dmul_rn(a, b), t = __dadd_rn(s, p), z = __dsub_rn(t, s);
          lost[e / 4][e % 4] += __dsub_rn(s, __dsub_rn(t, z)) + __dsub_rn(p, z) + fma(a, b, -p);
          s = t;
        } else {
          s = fma(a, b, s);
        }
      }
    }
  }
#pragma unroll
  for (int e = 0; e < 16; ++e) {
    i64 row = m0 + y + e / 4 * 16, column = n0 + x + e % 4 * 16;
    if (row >= r.m || column >= r.n) continue;
    i64 index = (batch * r.m + row) * r.n + column;
    double total = sum[e / 4][e % 4], rest = lost[e / 4][e % 4];
    double value = r.alpha * (isfinite(rest) ? total + rest : total);
    if (r.c) value += r.beta * load(r.c, index, r.output_type);
    if (r.bias) value += load(r.bias, column, r.output_type);
    r.d[index] = r.output_type == kS32 ? int(i64(value)) : value;  // s32 wraps around
  }
}

extern "C" __global__ void reference(const __grid_constant__ References all) {
  product<false>(all.each[blockIdx.y]);
}

extern "C" __global__ void reference_compensated(const __grid_constant__ References all) {
  product<true>(all.each[blockIdx.y]);
}

// ---------------------------------------------------------------------------------------------

struct ErrorStats {
  double error_squares, reference_squares;
  u64 outputs, unwritten, wrong, stray;
  u64 last_bad;  // the largest index that is unwritten, wrong or stray
};

struct Compare {
  const void *output;
  const double *reference;  // poison wherever the buffer holds no output
  ErrorStats *stats;
  i64 count;
  double relative, absolute;
  double overflow;  // from this magnitude on, an output may be infinite
  int type, complex;
};

template <class T>
__device__ void add_warp(T *total, T value) {
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0 && value != 0) atomicAdd(total, value);
}

// Whether the reference is NaN, infinite or near it; for a complex number, in either part.
__device__ bool is_special(const Compare &c, i64 i) {
  return !(fabs(c.reference[i]) < c.overflow && fabs(c.reference[i ^ c.complex]) < c.overflow);
}

// Multiplying a complex sum by alpha spreads an infinity of one part to the other as NaN.
__device__ bool matches_special(const Compare &c, i64 i) {
  double expected = c.reference[i], got = load(c.output, i, c.type);
  if (c.complex && !isfinite(got)) return true;
  if (isnan(expected)) return isnan(got);
  if (isinf(got)) return (got > 0) == (expected > 0);
  return isfinite(expected) && fabs(got - expected) <= c.absolute + c.relative * fabs(expected);
}

extern "C" __global__ void compare(Compare c) {
  ErrorStats t = {};
  for (i64 i = first_index(); i < c.count; i += index_step()) {
    double expected = c.reference[i];
    bool poison = is_poison(c.output, i, c.type), bad;
    if (is_poison(c.reference, i, kF64)) {
      t.stray += bad = !poison;
    } else if (is_special(c, i)) {
      bad = poison || !matches_special(c, i);
      t.outputs += 1, t.unwritten += poison, t.wrong += bad;
    } else {
      double error = fabs(load(c.output, i, c.type) - expected);
      bad = !(error <= c.absolute + c.relative * fabs(expected));
      t.outputs += 1, t.unwritten += poison && bad, t.wrong += bad;
      t.reference_squares += expected * expected;
      if (isfinite(error)) t.error_squares += error * error;
    }
    if (bad) t.last_bad = i;
  }
  add_warp(&c.stats->error_squares, t.error_squares);
  add_warp(&c.stats->reference_squares, t.reference_squares);
  add_warp(&c.stats->outputs, t.outputs);
  add_warp(&c.stats->unwritten, t.unwritten);
  add_warp(&c.stats->wrong, t.wrong);
  add_warp(&c.stats->stray, t.stray);
  if (t.last_bad) atomicMax(&c.stats->last_bad, t.last_bad);
}

// ---------------------------------------------------------------------------------------------

struct Checksum {
  u64 *words, *total;
  i64 count;
};

// Adds up a hash of every word and its place, and leaves poison behind for the next launch.
extern "C" __global__ void checksum(Checksum c) {
  u64 sum = 0;
  for (i64 i = first_index(); i < c.count; i += index_step()) {
    u64 x = (c.words[i] ^ i * 0x9E3779B97F4A7C15ull) * 0xBF58476D1CE4E5B9ull;
    sum += (x ^ x >> 29) * 0x94D049BB133111EBull;
    c.words[i] = ~0ull;
  }
  add_warp(c.total, sum);
}

constexpr int kPulseClocks = 1 << 14;

struct Contend {
  const volatile int *stop;
  u64 duration_ns;
};

// Fills a multiprocessor's shared-memory pipe with bank conflicts, so that the loads and stores of
// a kernel beside it take far longer than usual. It rests half of the time, or that kernel would
// hardly advance; and it is small, to fit beside most kernels.
extern "C" __global__ void contend(Contend c) {
  __shared__ uint4 lines[8][8];
  unsigned address = unsigned(__cvta_generic_to_shared(&lines[threadIdx.x % 8][threadIdx.x / 8 % 4]));
  u64 start, now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
  do {
    while (clock() & kPulseClocks) __nanosleep(200);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      asm volatile("st.volatile.shared.v4.u32 [%0], {%0, %0, %0, %0};" ::"r"(address) : "memory");
    }
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  } while (now - start < c.duration_ns && !*c.stop);
}

// ---------------------------------------------------------------------------------------------

struct Sweep {
  uint4 *data;
  i64 count;
};

// Evicts the L2 by reading, which leaves no dirty lines to be written back while we time.
extern "C" __global__ void sweep(Sweep s) {
  unsigned seen = 0;
  for (i64 i = first_index(); i < s.count; i += index_step()) seen |= s.data[i].x;
  if (seen) s.data[0].y = seen;
}
