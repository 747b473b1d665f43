// What the kernel and its launcher share. mma_a and mma_b are the instruction's operands, on its m
// and its n side. They are the problem's A and B, or B and A when the two are exchanged.

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Rows of the output that one staged store holds.
constexpr int kStoreRows = 64;

// The value of l2_hint that marks only the weights that one tile reads.
constexpr int kEvictReadOnce = 2;

// The largest cluster that every Hopper GPU runs, and so the most slots that one can add.
constexpr int kMostSummedSlots = 8;

// What the launcher needs to know; it reads this from the kernel's NAME_info.
struct KernelInfo {
  int threads, smem_bytes;
  int operand_size, output_size;
  int tile_m, tile_n, tile_k;
  int cluster_m, cluster_n, split_k;
  int widths;  // of mma_b's tile, each with its own tensor map
  bool exchange, mma_a_k_major, mma_b_k_major, staged_store;
  bool splits_f32;  // mma_b is first split into two tf32 matrices in the workspace
  bool triangular, grouped, has_bias, has_source, has_scales, block_scales;
  bool gated, interleaved, gathers;
  bool packed, has_zeros;  // mma_a is 4-bit weights
  bool quantizes;          // D is e4m3, with block scales
  bool combines;           // D has a row for each token, which is the weighted sum of its slots
};

// In the workspace, for the dynamic scheduler.
struct TileCounter {
  unsigned long long mark;
  unsigned next_tile, left;
};

// n and k are run-time values: compiling them in gained about 1% at most.
template <int Widths>
struct Parameters {
  int extent_m, extent_n, k;
  int batch;  // or the number of experts
  int raster, l2_hint;
  bool weights_early;  // they may be loaded before the previous kernel ends
  double alpha, beta;
  long long ldc, ldd, stride_c, stride_d;
  const void *c, *bias;
  void *d;
  const int *offsets;
  TileCounter *counter;  // or null, for the round-robin order
  Scales scales_m, scales_n;
  Gather gather;
  ExpertIds slot_experts;  // in place of the offsets, if a layer's slots are not sorted
  const char *group_scales, *zeros;  // of 4-bit weights
  float *scales_d;                   // if D is quantized: [blocks of 128][rows]
  const float *routing_weights;      // if the slots are combined
  TensorMap mma_a, mma_a_edge, mma_b_edge, store, store_tail, mma_b[Widths];
};

// Of an f32 kernel's NAME_prepare, which writes mma_b as [2 * batch][extent][ld]: rounded values,
// then remainders.
struct SplitParameters {
  const float *source;
  float *parts;
  long long row_stride, k_stride, batch_stride, ld;
  int extent, k;
};
constexpr int kSplitTile = 64, kSplitThreads = 256;
