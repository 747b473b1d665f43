// ---- Dynamic tile scheduler --------------------------------------------------------------------
// Experts' tiles differ in width. In round-robin order they let blocks drift apart, until those
// that need the same operand no longer meet in the L2. So a cluster can instead take the next tile
// that nobody has: its first producer fetches a number from a counter in the workspace, and
// broadcasts it to all its blocks. In a dense kernel this gained about 1% at most.

class DynamicScheduler {
 public:
  static DEVICE bool enabled(const Params &params) { return kGrouped && params.counter; }

  static DEVICE void init() {
#pragma unroll
    for (u32 slot = 0; slot < kSlots; ++slot) barrier_init(barrier(slot), 1);
    fence_barrier_init();
  }

  // The first block opens the counter while its first loads are under way, so that the others
  // seldom have to. Nothing depends on its being first.
  static DEVICE void open_early(TileCounter &counter) { open(counter), sign_off(counter); }

  DEVICE void leave(TileCounter &counter) const {
    if (Cluster::rank() == 0) open(counter), sign_off(counter);
  }

  // Does not wait for the number. Every round but the first has one.
  DEVICE void fetch(TileCounter &counter, u32 round) {
    if (Cluster::rank() == 0 && round == 1) open(counter);
    if (!fetches()) return;
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(fetched_)
                 : "l"(&counter.next_tile));
  }

  DEVICE void broadcast(u32 round) const {
    if (!fetches()) return;
    u32 slot = (round - 1) % kSlots;
    if (kCluster == 1) {
      smem_at<u32>(number(slot)) = fetched_;
      return barrier_arrive(barrier(slot));
    }
#pragma unroll
    for (u32 rank = 0; rank < kCluster; ++rank) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 4;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%1], %2, [%0];"
          ::"r"(in_block(barrier(slot), rank)), "r"(in_block(number(slot), rank)), "r"(fetched_)
          : "memory");
    }
  }

  static DEVICE u32 receive(u32 round) {
    u32 slot = (round - 1) % kSlots;
    barrier_wait(barrier(slot), (round - 1) / kSlots % 2);
    acquire_from_cluster();
    return __shfl_sync(~0u, smem_at<u32>(number(slot)), 0);
  }

 private:
  // A slot needs no barrier to free it: the pipeline keeps the producer within kStages tiles of the
  // consumers, or one more in ping-pong.
  static constexpr u32 kSlots = kStages + 2;
  // The marks are NaNs in every type of 16 bits or more, which no workspace holds by chance.
  static constexpr u64 kOpen = 0xFFF77FE3FFD97FB5, kOpening = 0xFFF77FE3FFD97FB6;

  static DEVICE u32 barrier(u32 slot) { return smem_base() + kSchedulerAt + 8 * slot; }
  static DEVICE u32 number(u32 slot) { return barrier(kSlots) + 4 * slot; }
  static DEVICE bool fetches() { return Cluster::rank() == 0 && lane() == 0; }

  // The workspace may hold anything, and clearing it before the launch would cost 1 to 2 us. So
  // whichever warp finds the counter closed clears it. Others wait only for that warp, which is
  // running, and never for a block that the GPU has yet to start.
  //
  // The whole warp loops: after a loop of one lane, ptxas keeps nothing in uniform registers.
  static DEVICE void open(TileCounter &counter) {
    u64 mark = 0;
    do {
      if (lane() != 0) continue;
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                   : "=l"(mark) : "l"(&counter.mark) : "memory");
      if (mark == kOpen || mark == kOpening) continue;
      if (atomicCAS(&counter.mark, mark, kOpening) != mark) continue;
      counter.next_tile = counter.left = 0, mark = kOpen;
      asm volatile("st.release.gpu.global.u64 [%0], %1;"
                   ::"l"(&counter.mark), "l"(mark) : "memory");
    } while (!__any_sync(~0u, mark == kOpen));
  }

  // Each cluster signs off once, and so does the early opener. The last one wipes the mark, which
  // therefore exists only while a launch runs.
  static DEVICE void sign_off(TileCounter &counter) {
    if (lane() != 0) return;
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before) : "l"(&counter.left) : "memory");
    if (before == gridDim.x / kCluster) counter.mark = 0;
  }

  u32 fetched_ = 0;
};
