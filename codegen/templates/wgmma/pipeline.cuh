// ---- Pipeline ----------------------------------------------------------------------------------

// A position in the ring of stages. The producer and each consumer keep their own.
struct Ring {
  u32 stage = 0, parity = 0;

  static DEVICE u32 barrier(u32 index) { return smem_base() + kBarriersAt + 8 * index; }
  static DEVICE u32 turn(u32 consumer) { return barrier(2 * kStages + consumer); }
  static DEVICE u32 partials() { return barrier(2 * kStages + 2); }

  static DEVICE void init() {
    // A multicast overwrites a stage in several blocks, so the consumers of all must free it.
    constexpr u32 kReaders = 4 * (kPingPong ? 1 : kConsumers) * kSharers;
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      barrier_init(barrier(stage), 1), barrier_init(barrier(kStages + stage), kReaders);
    }
    if (kPingPong) barrier_init(turn(0), 4), barrier_init(turn(1), 4);
    if (kSplitK > 1) barrier_init(partials(), 1);
    publish_barriers();
  }

  // Every thread calls this once, before it touches a barrier.
  static DEVICE void await_init() {
    if (kSharers > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      asm volatile("bar.sync 0;" ::: "memory");
    }
    if (kSplitK > 1 && !kPartialsInStages) cluster_arrive();  // reduce_partials waits for it
  }

  DEVICE u32 full() const { return barrier(stage); }
  DEVICE u32 empty() const { return barrier(kStages + stage); }
  DEVICE u32 p() const { return smem_base() + stage * kStageBytes; }
  DEVICE u32 q() const { return p() + TileP::kBytes; }

  DEVICE void wait_full() const { barrier_wait(full(), parity); }
  DEVICE void wait_empty() const { barrier_wait(empty(), parity ^ 1), acquire_from_cluster(); }

  // Called by each consumer warp once it has finished reading the stage.
  DEVICE void release() const {
    if (kSharers > 1) {
      if (lane() < kSharers) barrier_arrive_in_block(empty(), lane());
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

constexpr int kClaimAhead = 3;  // steps before a tile's last load, which hide the tally's latency

// The producer warp: it runs ahead of the consumers, from one tile into the next.
DEVICE void produce(const Params &params) {
  Ring ring;
  Tile tile;
  Scheduler scheduler(params);
  bool more = scheduler.next(tile);  // while a consumer sets up the barriers
  Ring::await_init();
  Claims claims;
  for (; more; more = scheduler.next(tile)) {
    int claim_step = claims_tiles(params) ? max(0, tile.steps - kClaimAhead) : -1;
    bool evicts = kGrouped && params.l2_hint == kEvictReadOnce ? tile.sole_reader : params.l2_hint;
    Feed<true> p(params.p, params.p_edge, kTileP, tile.p, params.extent_p,
                 kGrouped && !kExchange ? 0 : tile.plane, kExchange && evicts);
    Feed<false> q(params.q[kWidths > 1 ? tile.width / kWidthStep - 1 : 0], params.q_edge,
                  tile.width, tile.q, params.extent_q,
                  kGrouped && kExchange ? 0 : tile.plane * kPartsQ, !kExchange && evicts);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      if (kGrouped && step == claim_step) claims.draw(*params.tally, scheduler.round());
      ring.wait_empty();
      __syncwarp();
      if (!elected()) continue;
      barrier_expect(ring.full(), p.bytes + kPartsQ * q.bytes);
      p.load(ring.p(), ring.full(), tile.k(step));
#pragma unroll
      for (int part = 0; part < kPartsQ; ++part) {
        q.load(ring.q() + part * TileQ::kBytes, ring.full(), tile.k(step), part);
      }
    }
    if (claims_tiles(params)) claims.post(scheduler.round());
  }
  if (claims_tiles(params)) claims.leave(*params.tally);
  // A signal to a block that has left is a fault, so this one stays until its neighbours' last
  // releases are here. A relaxed cluster barrier would not do: it can overtake them.
  if (kSharers > 1) {
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage, ring.advance()) ring.wait_empty();
  }
}
