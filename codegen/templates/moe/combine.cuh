// ---- The weighted sum of a token's rows --------------------------------------------------------
// In f32 and in the order of the token's slots, so the bits are the same every time.

template <class T>
DEVICE void combine(const CombineParameters &job) {
  constexpr int kAtOnce = 8;  // loads in flight
  u32 across = ceil_div(job.hidden, 8 * kCombineThreads), token = blockIdx.x / across;
  u32 vector = blockIdx.x % across * kCombineThreads + threadIdx.x;
  bool inside = 8 * vector < job.hidden;
  float sums[8] = {};
  for (int first = 0; first < job.top_k; first += kAtOnce) {
    // The routing is older than the kernel before this one, so it is read while that still runs.
    int slot = token * job.top_k + first + lane(), row = -1;
    float weight = 0;
    if (lane() < min(kAtOnce, job.top_k - first) && job.ids.of(slot) < job.ids.experts) {
      row = job.rows ? job.rows[slot] : slot, weight = job.weights[slot];
    }
    if (first == 0) await_previous_kernel();
    Vector<T> values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      long long at = __shfl_sync(~0u, row, i);
      if (inside && at >= 0)
        values[i] = static_cast<const Vector<T> *>(job.products)[at * (job.hidden / 8) + vector];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float factor = __shfl_sync(~0u, weight, i);
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e] = fmaf(widen(values[i].parts[e]), factor, sums[e]);
    }
  }
  if (!inside) return;
  auto pair = [&](int i) { return Pair<T>::of(sums[2 * i], sums[2 * i + 1]).whole; };
  reinterpret_cast<uint4 *>(static_cast<T *>(job.d) + token * job.ldd)[vector] = {pair(0), pair(1),
                                                                                  pair(2), pair(3)};
}
