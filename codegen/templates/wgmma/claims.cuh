// ---- Claiming tiles ----------------------------------------------------------------------------
// Experts' tiles differ in width. Dealt out in turn, they let blocks drift apart, until those that
// need the same operand no longer meet in the L2. So a cluster can instead claim the next tile that
// nobody has: its first producer draws a number from the tally, and posts it to all its blocks.

class Claims {
 public:
  static DEVICE void init() {
#pragma unroll
    for (u32 slot = 0; slot < kSlots; ++slot) barrier_init(posted(slot), 1);
    publish_barriers();
  }

  // The first block opens the tally while its first loads are under way, so that the others
  // seldom have to. Nothing depends on its being first.
  static DEVICE void open_early(Tally &tally) { open(tally), sign_off(tally); }

  DEVICE void leave(Tally &tally) const {
    if (draws()) open(tally), sign_off(tally);
  }

  // Does not wait for the number. Every round but the first has one.
  DEVICE void draw(Tally &tally, u32 round) {
    if (!draws()) return;
    if (round == 1) open(tally);
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;" : "=r"(drawn_) : "l"(&tally.drawn));
  }

  DEVICE void post(u32 round) const {
    if (!draws()) return;
    u32 slot = (round - 1) % kSlots;
    if (kCluster == 1) {
      smem_at<u32>(number(slot)) = drawn_;
      return barrier_arrive(posted(slot));
    }
#pragma unroll
    for (u32 rank = 0; rank < kCluster; ++rank) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 4;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%1], %2, [%0];"
          ::"r"(in_block(posted(slot), rank)), "r"(in_block(number(slot), rank)), "r"(drawn_)
          : "memory");
    }
  }

  static DEVICE u32 receive(u32 round) {
    u32 slot = (round - 1) % kSlots;
    barrier_wait(posted(slot), (round - 1) / kSlots % 2);
    acquire_from_cluster();
    return __shfl_sync(~0u, smem_at<u32>(number(slot)), 0);
  }

 private:
  // A slot needs no barrier to free it: the ring keeps the producer within kStages tiles of the
  // consumers, or one more in ping-pong.
  static constexpr u32 kSlots = kStages + 2;
  // The marks are NaNs in every type of 16 bits or more, which no workspace holds by chance.
  static constexpr u64 kOpen = 0xFFF77FE3FFD97FB5, kOpening = 0xFFF77FE3FFD97FB6;

  static DEVICE u32 posted(u32 slot) { return smem_base() + kClaimsAt + 8 * slot; }
  static DEVICE u32 number(u32 slot) { return posted(kSlots) + 4 * slot; }
  static DEVICE bool draws() { return cluster_rank() == 0 && lane() == 0; }

  // The workspace may hold anything, and clearing it before the launch would cost 1 to 2 us. So
  // whichever thread finds the tally closed clears it. Others wait only for that thread, which is
  // running, and never for a block that the GPU has yet to start.
  static DEVICE void open(Tally &tally) {
    while (true) {
      u64 mark;
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(mark) : "l"(&tally.mark) : "memory");
      if (mark == kOpen) return;
      if (mark != kOpening && atomicCAS(&tally.mark, mark, kOpening) == mark) break;
    }
    tally.drawn = tally.left = 0;
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&tally.mark), "l"(kOpen) : "memory");
  }

  // Each cluster signs off once, and so does the early opener. The last one wipes the mark, which
  // therefore exists only while a launch runs.
  static DEVICE void sign_off(Tally &tally) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before) : "l"(&tally.left) : "memory");
    if (before == gridDim.x / kCluster) tally.mark = 0;
  }

  u32 drawn_ = 0;
};
