// ---- Pipeline ----------------------------------------------------------------------------------

// A stage and the phase of its barriers. The producer and each consumer keep their own.
struct PipelineState {
  u32 stage = 0, parity = 0;

  static DEVICE u32 barrier(u32 index) { return smem_base() + kBarriersAt + 8 * index; }
  static DEVICE u32 order(u32 consumer) { return barrier(2 * kStages + consumer); }
  static DEVICE u32 partials() { return barrier(2 * kStages + 2); }

  static DEVICE void init() {
    // A multicast overwrites a stage in several blocks, so the consumers of all must free it.
    constexpr u32 kReaders = 4 * (kPingPong ? 1 : kConsumers) * kMulticast;
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      barrier_init(barrier(stage), 1), barrier_init(barrier(kStages + stage), kReaders);
    }
    if (kPingPong) barrier_init(order(0), 4), barrier_init(order(1), 4);
    if (kSplitK > 1) barrier_init(partials(), 1);
    fence_barrier_init();
  }

  // Every thread calls this once, before it touches a barrier.
  static DEVICE void await_init() {
    if (kMulticast > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      asm volatile("bar.sync 0;" ::: "memory");
    }
    if (kSplitK > 1 && !kPartialsInStages) cluster_arrive();  // reduce_partials waits for it
  }

  DEVICE u32 full() const { return barrier(stage); }
  DEVICE u32 empty() const { return barrier(kStages + stage); }
  DEVICE u32 mma_a() const { return smem_base() + stage * kStageBytes; }
  DEVICE u32 mma_b() const { return mma_a() + MmaATile::kBytes; }

  DEVICE void wait_full() const { barrier_wait(full(), parity); }
  DEVICE void wait_empty() const { barrier_wait(empty(), parity ^ 1), acquire_from_cluster(); }

  // Called by each consumer warp once it has finished reading the stage.
  DEVICE void release() const {
    if (kMulticast > 1) {
      if (lane() < kMulticast) barrier_arrive_in_block(empty(), lane());
    } else if (lane() == 0) {
      barrier_arrive(empty());
    }
  }

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / kStages & 1;
    stage = (stage + steps) % kStages;
  }
};

constexpr int kFetchAhead = 3;  // steps before a tile's last load, which hide the counter's latency

// The producer warp: it runs ahead of the consumers, from one tile into the next.
DEVICE void produce(const Params &params) {
  PipelineState pipeline;
  Tile tile;
  Scheduler scheduler(params);
  bool more = scheduler.next(tile);  // while a consumer sets up the barriers
  PipelineState::await_init();
  DynamicScheduler dynamic;
  for (; more; more = scheduler.next(tile)) {
    int fetch_step = DynamicScheduler::enabled(params) ? max(0, tile.steps - kFetchAhead) : -1;
    bool evicts = kGrouped && params.l2_hint == kEvictReadOnce ? tile.sole_reader : params.l2_hint;
    TmaLoader<true> mma_a(params.mma_a, params.mma_a_edge, kTileM, tile.m, params.extent_m,
                 kGrouped && !kExchange ? 0 : tile.plane, kExchange && evicts);
    TmaLoader<false> mma_b(params.mma_b[kWidths > 1 ? tile.width / kWidthStep - 1 : 0],
                           params.mma_b_edge, tile.width, tile.n, params.extent_n,
                           kGrouped && kExchange ? 0 : tile.plane * kPartsB, !kExchange && evicts);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
      if (kGrouped && step == fetch_step) dynamic.fetch(*params.counter, scheduler.round());
      pipeline.wait_empty();
      __syncwarp();
      if (!elected()) continue;
      barrier_expect(pipeline.full(), mma_a.bytes + kPartsB * mma_b.bytes);
      mma_a.load(pipeline.mma_a(), pipeline.full(), tile.k(step));
#pragma unroll
      for (int part = 0; part < kPartsB; ++part) {
        mma_b.load(pipeline.mma_b() + part * MmaBTile::kBytes, pipeline.full(), tile.k(step), part);
      }
    }
    if (DynamicScheduler::enabled(params)) dynamic.broadcast(scheduler.round());
  }
  if (DynamicScheduler::enabled(params)) dynamic.leave(*params.counter);
  // A signal to a block that has left is a fault, so this one stays until its neighbours' last
  // releases are here. A relaxed cluster barrier would not do: it can overtake them.
  if (kMulticast > 1) {
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage, pipeline.advance()) pipeline.wait_empty();
  }
}
