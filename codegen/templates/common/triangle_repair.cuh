// `Parts` is 1 for f32 and 2 for cf32. It reads one row of each band, and seldom has more to do.
template <int Parts>
__device__ void repair_triangle(const TriangleRepair &job) {
  constexpr int kReach = 256;  // how far beyond its band a tile's last step along k may go
  auto at = [](const TriangleRepair::Matrix &matrix, int outer, int inner) {
    return matrix.data + Parts * (outer * matrix.outer_stride + inner * matrix.inner_stride);
  };
  auto is_nan = [](const float *x) { return isnan(x[0]) || isnan(x[Parts - 1]); };

  int across = (job.columns + job.kThreads - 1) / job.kThreads, lane = threadIdx.x % 32;
  int first = blockIdx.x / across * job.band, end = min(first + job.band, job.order);
  int own = blockIdx.x % across * job.kThreads + threadIdx.x;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  // This row meets every zero that any row of the band meets.
  int probe = job.low_k ? first : end - 1;
  unsigned suspects = __ballot_sync(~0u, own < job.columns && is_nan(at(job.d, probe, own)));

  for (; suspects; suspects &= suspects - 1) {
    int column = own - lane + __ffs(suspects) - 1;
    bool spoiled = false;
    for (int step = 1 + lane; step < job.band + kReach; step += 32) {
      int k = job.low_k ? probe + step : probe - step;
      if (k < 0 || k >= job.order) break;
      const float *x = at(job.dense, k, column);
      spoiled |= !isfinite(x[0]) || !isfinite(x[Parts - 1]);
    }
    if (!__any_sync(~0u, spoiled)) continue;

    for (int row = first + lane; row < end; row += 32) {
      if (!is_nan(at(job.d, row, column))) continue;
      double real = 0, imaginary = 0;
      for (int k = job.low_k ? 0 : row; k < (job.low_k ? row + 1 : job.order); ++k) {
        const float *t = at(job.triangle, row, k), *x = at(job.dense, k, column);
        bool one = job.unit && k == row;
        double t_real = one ? 1 : t[0];
        real += t_real * x[0];
        if (Parts == 1) continue;
        double t_imaginary = one ? 0 : job.conjugate ? -t[1] : t[1];
        real -= t_imaginary * x[1], imaginary += t_real * x[1] + t_imaginary * x[0];
      }
      at(job.d, row, column)[Parts - 1] = job.alpha * imaginary;
      at(job.d, row, column)[0] = job.alpha * real;
    }
  }
}
