// ---- Producer ----------------------------------------------------------------------------------
// It runs ahead of the consumers, from one tile into the next. Its first warp drives TMA and the
// dynamic scheduler; three more help only where tokens are gathered.
//
// It issues no L2 prefetches. One at the kernel's start gained about 1% at most, and so did
// fetching experts' weights 4 to 12 steps ahead, which at 8 steps read up to 49% more from memory.

constexpr int kFetchAhead = 3;  // steps before a tile's last load, which hide the counter's latency

DEVICE void produce(const Params &params, u32 warp) {
  using MmaALoader = {{ "GatedLoader" if config.activation else "TmaLoader<MmaATile, true>" }};
  PipelineState pipeline;
  Tile tile;
  Scheduler scheduler(params);
  bool more = scheduler.next(tile);  // while a consumer sets up the barriers
  PipelineState::await_init();
  DynamicScheduler dynamic;
  bool leads = kProducers == 1 || warp == 0, schedules = leads && DynamicScheduler::enabled(params);
  bool early = kInLayer && params.weights_early;
  for (; more; more = scheduler.next(tile)) {
    int fetch_step = schedules ? max(0, tile.steps - kFetchAhead) : -1;
    bool evicts = kGrouped && params.l2_hint == kEvictReadOnce ? tile.sole_reader : params.l2_hint;
    MmaALoader mma_a(params.mma_a, params.mma_a_edge, kTileM, tile.m, params.extent_m,
                     kGrouped && !kExchange ? 0 : tile.plane, kExchange && evicts);
    TmaLoader<MmaBTile, false> mma_b(
        params.mma_b[kWidths > 1 ? tile.width / kWidthStep - 1 : 0], params.mma_b_edge, tile.width,
        tile.n, params.extent_n, kGrouped && kExchange ? 0 : tile.plane * kPartsB, !kExchange && evicts);
    auto open_stage = [&](const PipelineState &stage, int step) {
      barrier_expect(stage.full(), mma_a.bytes + (kGathers ? 0 : kPartsB * mma_b.bytes));
      mma_a.load(stage.mma_a(), stage.full(), tile.k(step));
    };

    // The weights do not depend on the kernel before this one, so they can fill the stages
    // meanwhile.
    int opened = early ? min(tile.steps, kStages) : 0;
    if (early) {
      if (leads && elected()) {
#pragma unroll 1
        for (int step = 0; step < opened; ++step) open_stage({u32(step)}, step);
      }
      await_previous_kernel();
      early = false;
    }
{% if config.copies_async %}
    AsyncLoader copies(params, tile, warp);
{% endif %}

#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
      if (kGrouped && step == fetch_step) dynamic.fetch(*params.counter, scheduler.round());
      pipeline.wait_empty();
      __syncwarp();
      if (leads && elected()) {
        if (step >= opened) open_stage(pipeline, step);
#pragma unroll
        for (int part = 0; part < (kGathers ? 0 : kPartsB); ++part) {
          mma_b.load(pipeline.mma_b() + part * MmaBTile::kBytes, pipeline.full(), tile.k(step),
                     part);
        }
      }
{% if config.copies_async %}
      __syncwarp();
      copies.load_next(pipeline);
{% endif %}
    }
    if (schedules) dynamic.broadcast(scheduler.round());
  }
  if (early) await_previous_kernel();
  if (schedules) dynamic.leave(*params.counter);
{% if config.copies_async %}
  asm volatile("cp.async.wait_all;" ::: "memory");
{% endif %}
  // A signal to a block that has left is a fault, so this one stays until its neighbours' last
  // releases are here. A relaxed cluster barrier would not do: it can overtake them.
  if (kMulticast > 1) {
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage, pipeline.advance()) pipeline.wait_empty();
  }
}
