// Of a consumer's first rows of mma_a, and of mma_b, in a stage.
struct Descriptors {
  u64 a, b;

  DEVICE Descriptors(const WarpPosition &position, const PipelineState &pipeline)
      : a(MmaATile::descriptor(pipeline.mma_a() + position.first_row / 64 * MmaATile::offset(64, 0))),
        b(MmaBTile::descriptor(pipeline.mma_b())) {}

  // To the stage that `pipeline` has just reached. Only the address in the low words changes.
  DEVICE void follow(const PipelineState &pipeline) {
    u32 step = (pipeline.stage ? 1 : 1 - kStages) * (kStageBytes / 16);
    a = a >> 32 << 32 | u32(u32(a) + step), b = b >> 32 << 32 | u32(u32(b) + step);
  }
};

// One instruction: a block of mma_a's rows by mma_b, for the 32 bytes from `k` on.
template <int Width>
DEVICE void multiply_slice(BlockSums &sums, const Descriptors &stage, int block, int k, bool adds) {
  // Rows start at multiples of 64, so descriptors differ by constants, in units of 16 bytes.
  mma<Width>(sums, stage.a + MmaATile::offset(kBlockStride * block, k) / 16,
             stage.b + MmaBTile::offset(0, k) / 16, adds);
}
