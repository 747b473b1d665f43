// ---- Quantizing 16-bit activations to e4m3 -----------------------------------------------------
// A scale is the largest magnitude that it covers over 448, which is e4m3's largest number.

template <class T>
DEVICE float largest_of(const Vector<T> &vector) {
  float found = 0;
#pragma unroll
  for (T part : vector.parts) found = fmaxf(found, fabsf(widen(part)));
  return found;
}

template <class T>
DEVICE uint2 quantized(const Vector<T> &vector, float scale) {
  float inverse = 1 / scale;
  u16 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i])
        : "f"(widen(vector.parts[2 * i + 1]) * inverse), "f"(widen(vector.parts[2 * i]) * inverse));
  }
  return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
}

template <class T>
DEVICE const Vector<T> *source_row(const QuantizeParameters &job, int row) {
  return reinterpret_cast<const Vector<T> *>(job.from.data +
                                             u64(job.from.token_of(row)) * job.from.row_bytes);
}

// The scale for the largest of `Lanes` neighbouring lanes' values. The floor keeps zeros from NaN.
template <int Lanes>
DEVICE float shared_scale(float largest) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
  return fmaxf(largest, 1e-10f) / 448;
}

// A scale for each 128 elements of a row, which half a warp holds.
template <class T>
DEVICE void quantize_blocks(const QuantizeParameters &job) {
  constexpr u32 kAtOnce = kQuantizeThreads / 16;
  u32 across = ceil_div(job.width, 128), rows[kQuantizeVectors], columns[kQuantizeVectors];
  Vector<T> values[kQuantizeVectors] = {};
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kQuantizeVectors; ++i) {
    u32 block = (blockIdx.x * kQuantizeVectors + i) * kAtOnce + threadIdx.x / 16;
    rows[i] = block / across, columns[i] = block % across * 128 + threadIdx.x % 16 * 8;
    if (rows[i] < job.rows && columns[i] < job.width)
      values[i] = source_row<T>(job, rows[i])[columns[i] / 8];
  }
#pragma unroll
  for (int i = 0; i < kQuantizeVectors; ++i) {
    float scale = shared_scale<16>(largest_of(values[i]));
    if (rows[i] >= job.rows || columns[i] >= job.width) continue;
    *reinterpret_cast<uint2 *>(job.to + rows[i] * job.ld + columns[i]) = quantized(values[i], scale);
    if (columns[i] % 128 == 0)
      *const_cast<float *>(job.scales.of(0, rows[i], columns[i] / 128)) = scale;
  }
}

// One scale for a row, which one block reads twice.
template <class T>
DEVICE void quantize_row(const QuantizeParameters &job) {
  __shared__ float of_warps[kQuantizeThreads / 32];
  await_previous_kernel();
  const Vector<T> *row = source_row<T>(job, blockIdx.x);
  float largest = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < job.width / 8; i += kQuantizeThreads) {
    largest = fmaxf(largest, largest_of(Vector<T>(row[i])));
  }
  float scale = shared_scale<32>(largest);
  if (lane() == 0) of_warps[threadIdx.x / 32] = scale;
  __syncthreads();
  for (float other : of_warps) scale = fmaxf(scale, other);
  if (threadIdx.x == 0) *const_cast<float *>(job.scales.of(0, blockIdx.x)) = scale;
#pragma unroll 4
  for (int i = threadIdx.x; i < job.width / 8; i += kQuantizeThreads) {
    reinterpret_cast<uint2 *>(job.to + blockIdx.x * job.ld)[i] = quantized(Vector<T>(row[i]), scale);
  }
}

// The rows as they are, for a product that does not gather them itself.
template <class T>
DEVICE void copy_row(const QuantizeParameters &job) {
  await_previous_kernel();
  const Vector<T> *row = source_row<T>(job, blockIdx.x);
  Vector<T> *to = reinterpret_cast<Vector<T> *>(job.to) + blockIdx.x * job.ld / 8;
#pragma unroll 4
  for (int i = threadIdx.x; i < job.width / 8; i += kQuantizeThreads) to[i] = row[i];
}
