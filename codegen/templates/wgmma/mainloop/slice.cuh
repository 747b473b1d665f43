// One instruction: a block of mma_a's rows by mma_b, for the 32 bytes from `k` on.
template <int Width>
DEVICE void multiply_slice(BlockSums &sums, const WarpPosition &position,
                           const PipelineState &pipeline, int block, int k, bool adds) {
  // Rows start at multiples of 64, so descriptors differ by constants, in units of 16 bytes.
  u64 a =
      MmaATile::descriptor(pipeline.mma_a() + position.first_row / 64 * MmaATile::offset(64, 0));
  u64 b = MmaBTile::descriptor(pipeline.mma_b());
  mma<Width>(sums, a + MmaATile::offset(kBlockStride * block, k) / 16,
             b + MmaBTile::offset(0, k) / 16, adds);
}
