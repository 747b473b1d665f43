// ---- Consumers that add a token's slots --------------------------------------------------------
// Each block of the cluster sends its slot's outputs to the first one's shared memory. That block
// weights and adds them as the combine kernel does, so the bits are the same.

DEVICE void consume(const Params &params, const WarpPosition &position) {
  static_assert(!kPingPong && kCluster == 1);
  constexpr u32 kSlotBytes = kTileM * sizeof(Output);
  Scheduler scheduler(params);
  int top_k = params.gather.top_k, slot = scheduler.token * top_k + lane();
  float weight = 0;  // of the lane's slot
  if (lane() < top_k && params.slot_experts.of(slot) < params.slot_experts.experts)
    weight = params.routing_weights[slot];

  // The token is the tile's first column, of which every fourth lane holds two rows of each block.
  u32 pairs[kBlocks] = {};
  bool holds = lane() % 4 == 0;
  if (Tile tile; scheduler.next(tile)) {
    Epilogue epilogue(params, position, tile);
    PipelineState pipeline;
    Accumulators sums;
    multiply(sums, position, tile, pipeline);
    epilogue.apply(sums, 0);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      pairs[block] = OutputPair::of(sums[block][0], sums[block][2]).whole;
  }

  auto place = [&](u32 sender, int block) {
    return smem_base() + kScratchAt + (sender - 1) * kSlotBytes + block * 128 * kConsumers +
           threadIdx.x / 4 * 4;
  };
  cluster_wait();  // the first block has started, and has set up its barrier
  if (scheduler.rank) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (holds) {
        send_word(in_block(place(scheduler.rank, block), 0), pairs[block],
                  in_block(PipelineState::partials(), 0));
      }
    }
    return;
  }
  if (threadIdx.x == 0) barrier_expect(PipelineState::partials(), (top_k - 1) * kSlotBytes);
  barrier_wait(PipelineState::partials(), 0);
  acquire_from_cluster();

  float totals[kBlocks][2] = {};
#pragma unroll
  for (int sender = 0; sender < kMostSummedSlots; ++sender) {
    float factor = __shfl_sync(~0u, weight, sender);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      u32 pair = !sender ? pairs[block] : sender < top_k ? smem_at<u32>(place(sender, block)) : 0;
      totals[block][0] = fmaf(widen(Output(pair)), factor, totals[block][0]);
      totals[block][1] = fmaf(widen(Output(pair >> 16)), factor, totals[block][1]);
    }
  }
  Output *row = static_cast<Output *>(params.d) + scheduler.token * params.ldd;
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    int m = scheduler.m + position.row(i / 2, i % 2);
    if (holds && m < params.extent_m) row[m] = OutputPair::of(totals[i / 2][i % 2], 0).parts[0];
  }
}
