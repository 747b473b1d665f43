// What the kernels and their launcher share. mma_a and mma_b are the instruction's operands, on its
// m and its n side. They are the problem's A and B, or B and A when the two are exchanged.

// What the launcher needs to know; it reads this from the kernel's NAME_info.
struct KernelInfo {
  int threads, reduce_threads, smem_bytes;
  int tile_m, tile_n, split_k;
  int group;  // of 4-bit weights, or 0
  bool exchange, grouped, layer, has_bias, has_source, has_zeros;
};

// An operand whose k is contiguous.
struct Rows {
  const char *data;
  long long plane_bytes;  // from one batch or expert to the next
  unsigned row_chunks;    // from one row to the next, in chunks of 16 bytes
};

struct Parameters {
  int extent_m, extent_n, k;
  int batch;  // or the number of experts
  int raster;
  float alpha, beta;
  Rows mma_a, mma_b;
  const char *group_scales, *zeros;  // of 4-bit weights, which are always mma_a
  long long ldc, ldd, stride_c, stride_d;
  const void *c, *bias;
  void *d;
  float *partials;  // the sums of each part of k, if it is split
  const int *offsets;
  Gather gather;
  ExpertIds slot_experts;  // in place of the offsets, if a layer's slots are not sorted
};
