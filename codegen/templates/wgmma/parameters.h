// What the kernel and its launcher share. The kernel speaks of P and Q, the operands on the M and
// the N side of the instruction: A and B, or B and A when they are exchanged.

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Rows of the output that one staged store holds.
constexpr int kStoreRows = 64;

// The value of l2_hint that marks only the weights that one tile reads.
constexpr int kEvictReadOnce = 2;

// What the launcher needs to know; it reads them from the kernel's NAME_traits.
struct Traits {
  int threads, smem_bytes;
  int operand_size, output_size;
  int tile_p, tile_q, tile_k;
  int cluster_p, cluster_q, split_k;
  int exchange, p_k_major, q_k_major;
  int widths;        // of Q's tile, each with its own tensor map
  int staged_store;
  int splits_f32;    // Q is first split into two tf32 matrices in the workspace
  int grouped, has_bias, has_source, has_scales;
};

// In the workspace, when clusters claim their tiles.
struct Tally {
  unsigned long long mark;
  unsigned drawn, left;
};

template <int Widths>
struct Parameters {
  int extent_p, extent_q, k;
  int batch;  // or the number of experts
  int raster, l2_hint, scale_step;
  double alpha, beta;
  long long ldc, ldd, stride_c, stride_d;
  const void *c, *bias;
  void *d;
  const int *offsets;
  Tally *tally;  // or null, and the tiles are dealt out in turn
  const float *scale_p, *scale_q;
  TensorMap p, p_edge, q_edge, store, store_tail, q[Widths];
};

// Of NAME_split, which writes Q as [2 * batch][extent][ld]: rounded values, then remainders.
struct SplitParameters {
  const float *source;
  float *parts;
  long long row_stride, k_stride, batch_stride, ld;
  int extent, k;
};
constexpr int kSplitTile = 64, kSplitThreads = 256;
