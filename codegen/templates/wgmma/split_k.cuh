// ---- Split-K within a cluster ------------------------------------------------------------------
// Each block sums a part of k and owns every kSplitK-th octet. The others send their sums for it
// straight into its shared memory, and it adds them in a fixed order: no workspace, no atomics,
// and the same bits every time.

DEVICE void reduce_partials(Sums &sums, const Tile &tile) {
  constexpr u32 kOwned = (kOctets + kSplitK - 1) / kSplitK, kVectorBytes = 128 * kConsumers * 16;
  u32 rank = cluster_rank(), octets = min(u32(kOctets), ceil_div(tile.q_end - tile.q, 8));
  auto slot = [&](u32 sender, u32 octet, u32 block) {
    u32 vector = (sender * kOwned + octet / kSplitK) * kBlocks + block;
    return smem_base() + (kPartialsInStages ? 0 : kScratchAt) + vector * kVectorBytes +
           threadIdx.x * 16;
  };

  if (threadIdx.x == 0) {
    u32 owned = (octets + kSplitK - 1 - rank) / kSplitK;
    barrier_expect(Ring::partials(), owned * (kSplitK - 1) * kBlocks * kVectorBytes);
  }
  // Every block must have started; and if its stages are to be overwritten, finished with them.
  if (kPartialsInStages) cluster_arrive();
  cluster_wait();
#pragma unroll
  for (u32 i = 0; i < kOctets * kBlocks; ++i) {
    u32 octet = i / kBlocks, owner = octet % kSplitK;
    if (octet >= octets || owner == rank) continue;
    const float *four = &sums[i % kBlocks][4 * octet];
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
        "[%0], { %2, %3, %4, %5 }, [%1];"
        ::"r"(in_block(slot(rank - (rank > owner), octet, i % kBlocks), owner)),
        "r"(in_block(Ring::partials(), owner)), "f"(four[0]), "f"(four[1]), "f"(four[2]),
        "f"(four[3]) : "memory");
  }
  barrier_wait(Ring::partials(), 0);
  acquire_from_cluster();
#pragma unroll
  for (u32 i = 0; i < kOctets * kBlocks; ++i) {
    u32 octet = i / kBlocks;
    if (octet >= octets || octet % kSplitK != rank) continue;
    float *four = &sums[i % kBlocks][4 * octet];
#pragma unroll
    for (u32 sender = 0; sender < kSplitK - 1; ++sender) {
      float4 part = smem_at<float4>(slot(sender, octet, i % kBlocks));
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }
}
