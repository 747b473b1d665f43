// ---- Adding up the parts of k ------------------------------------------------------------------
// Parts are always added in the order of k, so the bits are the same every time. They are kept as
// the threads hold them, one fragment's four sums together.

constexpr u32 kTileThreads = kThreads / kWarpsK;  // those that hold a part of the tile
constexpr u32 kPartVectors = kTileThreads * kBlocks * kFragments;

DEVICE u32 vector_index(int block, int fragment) {
  return (fragment * kBlocks + block) * kTileThreads + threadIdx.x % kTileThreads;
}

DEVICE void write_part(float4 *part, const Accumulators &sums, const Tile &tile) {
#pragma unroll
  for (int i = 0; i < kFragments * kBlocks; ++i) {
    int fragment = i / kBlocks, block = i % kBlocks;
    const Sum *four = &sums[block][4 * fragment];
    if (tile.n + 8 * fragment >= tile.n_end) break;
    part[vector_index(block, fragment)] = {four[0], four[1], four[2], four[3]};
  }
}

// Adds `Count` parts, to every `Every`th fragment from `first` on.
template <int Count, int Every>
DEVICE void add_parts(Accumulators &sums, const float4 *parts, const Tile &tile, u32 first) {
#pragma unroll
  for (int i = 0; i < kFragments * kBlocks; ++i) {
    int fragment = i / kBlocks, block = i % kBlocks;
    if (fragment % Every != first || tile.n + 8 * fragment >= tile.n_end) continue;
    Sum *four = &sums[block][4 * fragment];
#pragma unroll
    for (int part = 0; part < Count; ++part) {
      float4 more = parts[part * kPartVectors + vector_index(block, fragment)];
      four[0] += more.x, four[1] += more.y, four[2] += more.z, four[3] += more.w;
    }
  }
}

// The warps with the first part of k receive the others' sums, through the stages' memory.
DEVICE void reduce_warps(Accumulators &sums, const WarpPosition &position, const Tile &tile) {
  if (kWarpsK == 1) return;
  float4 *parts = reinterpret_cast<float4 *>(smem);
  if (position.k_part) write_part(parts + (position.k_part - 1) * kPartVectors, sums, tile);
  __syncthreads();
  if (!position.k_part) add_parts<kWarpsK - 1, 1>(sums, parts, tile, 0);
  __syncthreads();
}

// Where the blocks that split a tile's k leave their sums. Such a grid has a block for each part.
DEVICE float4 *part_of_block(const Params &params, u32 block) {
  return reinterpret_cast<float4 *>(params.partials) + u64(block) * kPartVectors;
}
