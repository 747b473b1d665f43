// ---- Split-K within a cluster ------------------------------------------------------------------
// Each block sums a part of k and owns every kSplitK-th fragment. The others send their sums for it
// straight into its shared memory, and it adds them in a fixed order: no workspace, no atomics,
// and the same bits every time.

DEVICE void reduce_partials(Accumulators &sums, const Tile &tile) {
  constexpr u32 kOwned = (kFragments + kSplitK - 1) / kSplitK, kVectorBytes = 128 * kConsumers * 16;
  u32 rank = Cluster::rank(), fragments = min(u32(kFragments), ceil_div(tile.n_end - tile.n, 8));
  auto slot = [&](u32 sender, u32 fragment, u32 block) {
    u32 vector = (sender * kOwned + fragment / kSplitK) * kBlocks + block;
    return smem_base() + (kPartialsInStages ? 0 : kScratchAt) + vector * kVectorBytes +
           threadIdx.x * 16;
  };

  if (threadIdx.x == 0) {
    u32 owned = (fragments + kSplitK - 1 - rank) / kSplitK;
    barrier_expect(PipelineState::partials(), owned * (kSplitK - 1) * kBlocks * kVectorBytes);
  }
  // Every block must have started; and if its stages are to be overwritten, finished with them.
  if (kPartialsInStages) cluster_arrive();
  cluster_wait();
#pragma unroll
  for (u32 i = 0; i < kFragments * kBlocks; ++i) {
    u32 fragment = i / kBlocks, owner = fragment % kSplitK;
    if (fragment >= fragments || owner == rank) continue;
    const float *four = &sums[i % kBlocks][4 * fragment];
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
        "[%0], { %2, %3, %4, %5 }, [%1];"
        ::"r"(in_block(slot(rank - (rank > owner), fragment, i % kBlocks), owner)),
        "r"(in_block(PipelineState::partials(), owner)), "f"(four[0]), "f"(four[1]), "f"(four[2]),
        "f"(four[3]) : "memory");
  }
  barrier_wait(PipelineState::partials(), 0);
  acquire_from_cluster();
#pragma unroll
  for (u32 i = 0; i < kFragments * kBlocks; ++i) {
    u32 fragment = i / kBlocks;
    if (fragment >= fragments || fragment % kSplitK != rank) continue;
    float *four = &sums[i % kBlocks][4 * fragment];
#pragma unroll
    for (u32 sender = 0; sender < kSplitK - 1; ++sender) {
      float4 part = smem_at<float4>(slot(sender, fragment, i % kBlocks));
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }
}
