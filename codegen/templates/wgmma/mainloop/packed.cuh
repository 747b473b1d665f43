// ---- Main loop: 4-bit weights, widened in registers --------------------------------------------
// One slice of k is widened while the tensor cores multiply the one before it.
//
// With several widths a step ends with nothing in flight, and the other consumers fill the gap.
// Otherwise ptxas reserves each width's last slice throughout, and then serialises every wgmma.

template <int Width>
DEVICE void multiply_width(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                           PipelineState &pipeline) {
  constexpr bool kDrains = kWidths > 1;
  constexpr int kRuns = kTileK / 32, kSliceSteps = kSliceK / kMmaK;
  clear(sums);
#pragma unroll
  for (BlockSums &block : sums) fence_registers(block);
  PipelineState previous = pipeline;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    pipeline.wait_full();
    MmaARegisters runs[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run) runs[run] = runs[run - 1];  // its group may go on
      runs[run].read(pipeline.codes(), pipeline.group_scales(), position, 2 * run);
    }
{% if config.packed.codes == "e2m1" %}
    u32 scale_bits = 0;
#pragma unroll
    for (const MmaARegisters &run : runs) scale_bits |= run.scale_bits();
    bool large_scales = __any_sync(~0u, scale_bits >= kSmallScales);  // rare in a real model
{% endif %}
    u64 b = MmaBTile::descriptor(pipeline.mma_b());
#pragma unroll
    for (int first = 0; first < kTileK / kMmaK; first += kSliceSteps) {
      u32 a[kSliceSteps * kBlocks][4];
      auto widen_slice = [&](auto operand) {
#pragma unroll
        for (int i = 0; i < kSliceSteps * kBlocks; ++i) {
          int at = first + i / kBlocks;
          (runs[at / 2].*operand)(i % kBlocks, at, a[i]);
          asm volatile("" : "+r"(a[i][0]), "+r"(a[i][1]), "+r"(a[i][2]), "+r"(a[i][3]));
        }
      };
{% if config.packed.codes == "e2m1" %}
      widen_slice(&MmaARegisters::small_operand);
      if (large_scales) widen_slice(&MmaARegisters::operand);
{% else %}
      widen_slice(&MmaARegisters::operand);
{% endif %}
      mma_fence();
#pragma unroll
      for (int i = 0; i < kSliceSteps * kBlocks; ++i) {
        u32 k = (first + i / kBlocks) * kMmaK;
        mma<Width>(sums[i % kBlocks], a[i], b + MmaBTile::offset(0, k) / 16, true);
      }
      mma_commit();
      mma_wait<1>();
      if (!kDrains && first == 0 && step) previous.release();
    }
    finish_stage_accesses();
    if (kDrains) mma_wait<0>(), pipeline.release();
    previous = pipeline;
    pipeline.advance();
  }
  position.hand_over_mainloop();
  if (!kDrains) mma_wait<0>(), previous.release();
#pragma unroll
  for (BlockSums &block : sums) fence_registers(block);
}
