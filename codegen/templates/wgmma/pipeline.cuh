// ---- Pipeline ----------------------------------------------------------------------------------

// A stage and the phase of its barriers. The producer and each consumer keep their own.
struct PipelineState {
  u32 stage = 0, parity = 0;

  static DEVICE u32 barrier(u32 index) { return smem_base() + kBarriersAt + 8 * index; }
  static DEVICE u32 order(u32 consumer) { return barrier(2 * kStages + consumer); }
  static DEVICE u32 partials() { return barrier(2 * kStages + 2); }
  static DEVICE u32 maxima(u32 index) { return barrier(2 * kStages + 3 + index); }

  static DEVICE void init() {
    // A multicast overwrites a stage in several blocks, so the consumers of all must free it.
    constexpr u32 kReaders = 4 * (kPingPong ? 1 : kConsumers) * kMulticast;
    // TMA's thread fills a stage, and so does every producer thread that uses cp.async.
    constexpr u32 kWriters = 1 + (kCopiesAsync ? 32 * kProducers : 0);
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      barrier_init(barrier(stage), kWriters), barrier_init(barrier(kStages + stage), kReaders);
    }
    if (kPingPong) barrier_init(order(0), 4), barrier_init(order(1), 4);
    if (kSplitK > 1 || kCombines) barrier_init(partials(), 1);
    fence_barrier_init();
  }

  // Every thread calls this once, before it touches a barrier.
  static DEVICE void await_init() {
    if (kMulticast > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      asm volatile("bar.sync 0;" ::: "memory");
    }
    // The blocks that send each other sums wait for this before they do.
    if ((kSplitK > 1 && !kPartialsInStages) || kCombines) cluster_arrive();
  }

  DEVICE u32 full() const { return barrier(stage); }
  DEVICE u32 empty() const { return barrier(kStages + stage); }
  DEVICE u32 mma_a() const { return smem_base() + stage * kStageBytes; }
  DEVICE u32 mma_b() const { return mma_a() + MmaATile::kBytes; }
{% if config.packed %}

  // As offsets in shared memory.
  DEVICE u32 codes() const { return stage * kStageBytes; }
  DEVICE u32 group_scales() const { return kScalesAt + stage * kStageScaleBytes; }
{% endif %}

  DEVICE void wait_full() const {
    barrier_wait(full(), parity);
    if (kGathers) fence_async_proxy();  // cp.async wrote the tokens, and wgmma will read them
  }

  DEVICE void wait_empty() const { barrier_wait(empty(), parity ^ 1), acquire_from_cluster(); }

  // Called by each consumer warp once it has finished reading the stage. One arrival for a whole
  // warpgroup gained about 1% at most.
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
