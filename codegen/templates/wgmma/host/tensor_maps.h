// ---- Describing matrices to TMA ----------------------------------------------------------------

// One side of the product, as a stack of matrices [extent, k].
struct Operand {
  const void *data;
  int extent;
  int64_t ld, plane_stride;
  int planes;
  bool k_major;
  Scales scales;
  bool packed;  // 4-bit codes, whose strides count words
};

// How TMA sees an operand. It takes 4-bit codes as bytes, with one line for a row of a tile.
struct Elements {
  cuuint64_t size, depth, row_bytes, plane_bytes;
  cuuint32_t line;

  Elements(const KernelInfo &t, const Operand &o, int k)
      : size(o.packed ? 1 : t.operand_size), depth(o.packed ? k / 2 : k),
        row_bytes(o.ld * (o.packed ? 4 : size)),
        plane_bytes(o.planes > 1 ? o.plane_stride * (o.packed ? 4 : size) : row_bytes),
        line(o.packed ? t.tile_k / 2 : 128 / size) {}
};

template <int Rank>
int encode(TensorMap &map, int size, const void *data, const cuuint64_t (&extents)[Rank],
           const cuuint64_t (&strides)[Rank - 1], const cuuint32_t (&box)[Rank], bool swizzled) {
  const cuuint32_t dense[] = {1, 1, 1, 1, 1};
  auto type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
              : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
              : size == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                          : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  auto swizzle = !swizzled             ? CU_TENSOR_MAP_SWIZZLE_NONE
                 : box[0] * size == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                 : box[0] * size == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : CU_TENSOR_MAP_SWIZZLE_128B;
  // An L2 promotion of 0 or 256 bytes gained about 1% at most.
  DRIVER(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap *>(&map), type, Rank,
         const_cast<void *>(data), extents, strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
         swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return 0;
}

// A box is one line wide and `lines` high.
int encode_operand(TensorMap &map, const KernelInfo &t, const Operand &o, int k, int lines) {
  Elements e(t, o, k);
  cuuint64_t extent = o.extent;
  return encode<3>(
      map, e.size, o.data,
      {o.k_major ? e.depth : extent, o.k_major ? extent : e.depth, cuuint64_t(o.planes)},
      {e.row_bytes, e.plane_bytes}, {e.line, cuuint32_t(lines), 1}, true);
}

// The maps for one block's share of a tile: for each of its widths, and for the tensor's edge.
int encode_shares(TensorMap *maps, TensorMap &edge, const KernelInfo &t, const Operand &o, int k,
                  int rows, int widths, int receivers) {
  int share = (o.k_major ? rows : t.tile_k) / receivers;
  for (int i = 0; i < widths; ++i)
    CHECK(encode_operand(maps[i], t, o, k, share / widths * (i + 1)));
  if (o.k_major && o.extent % share) return encode_operand(edge, t, o, k, o.extent % share);
  edge = maps[0];
  return 0;
}

// Gate and up weights, in alternating groups of eight rows (see GatedLoader).
int encode_gated(TensorMap &map, const KernelInfo &t, const Operand &o, int k) {
  Elements e(t, o, k);
  cuuint64_t row = e.row_bytes, width = o.extent / 2;
  cuuint64_t next = t.interleaved ? 2 * row : row, to_up = t.interleaved ? row : width * row;
  return encode<5>(map, e.size, o.data, {e.depth, 8, 2, width / 8, cuuint64_t(o.planes)},
                   {next, to_up, 8 * next, e.plane_bytes},
                   {e.line, 8, 2, cuuint32_t(t.tile_m / 16), 1}, true);
}

// D as overlapping windows of rows, window i ending before row i (see Store::send).
int encode_output(TensorMap &map, const KernelInfo &t, const tiletune_arguments &call,
                  int columns) {
  const tiletune_product &p = call.product;
  cuuint64_t row_bytes = p.ldd * t.output_size, planes = t.grouped ? 1 : call.batch;
  return encode<4>(
      map, t.output_size, static_cast<char *>(p.d) - kStoreRows * row_bytes,
      {cuuint64_t(p.n), kStoreRows, cuuint64_t(p.m) + 1, planes},
      {row_bytes, row_bytes, planes > 1 ? cuuint64_t(call.stride_d * t.output_size) : row_bytes},
      {cuuint32_t(columns), kStoreRows, 1, 1}, columns == 64);
}
