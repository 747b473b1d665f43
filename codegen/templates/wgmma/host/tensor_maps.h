// ---- Describing matrices to TMA ----------------------------------------------------------------

// One side of the product, as a stack of matrices [extent, k].
struct Operand {
  const void *data;
  int extent;
  int64_t ld, plane_stride;
  int planes;
  bool k_major;
  Scales scales;
};

template <int Rank>
int encode(TensorMap &map, int size, const void *data, const cuuint64_t (&extents)[Rank],
           const cuuint64_t (&strides)[Rank - 1], const cuuint32_t (&box)[Rank], bool swizzled) {
  const cuuint32_t dense[] = {1, 1, 1, 1, 1};
  auto type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
              : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
              : size == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                          : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  // An L2 promotion of 0 or 256 bytes gained about 1% at most.
  DRIVER(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap *>(&map), type, Rank,
         const_cast<void *>(data), extents, strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
         swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return 0;
}

// A box is one line wide and `lines` high.
int encode_operand(TensorMap &map, const KernelInfo &t, const Operand &o, int k, int lines) {
  cuuint64_t size = t.operand_size, extent = o.extent, depth = k;
  return encode<3>(
      map, size, o.data,
      {o.k_major ? depth : extent, o.k_major ? extent : depth, cuuint64_t(o.planes)},
      {o.ld * size, (o.planes > 1 ? o.plane_stride : o.ld) * size},
      {cuuint32_t(128 / size), cuuint32_t(lines), 1}, true);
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
  cuuint64_t size = t.operand_size, row = o.ld * size, width = o.extent / 2;
  cuuint64_t next = t.interleaved ? 2 * row : row, to_up = t.interleaved ? row : width * row;
  return encode<5>(map, size, o.data, {cuuint64_t(k), 8, 2, width / 8, cuuint64_t(o.planes)},
                   {next, to_up, 8 * next, o.planes > 1 ? o.plane_stride * size : row},
                   {cuuint32_t(128 / size), 8, 2, cuuint32_t(t.tile_m / 16), 1}, true);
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
