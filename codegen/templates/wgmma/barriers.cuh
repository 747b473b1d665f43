// ---- Barriers ----------------------------------------------------------------------------------
// Shared memory is addressed by 32-bit offsets throughout.

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Returns once the phase with this parity is complete. A suspend-time hint gained 1% at most.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until so many bytes have been delivered.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same address in another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

DEVICE void barrier_arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}

// Into another block, whose barrier counts the four bytes. Both addresses come from in_block.
DEVICE void send_word(u32 to, u32 word, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(to), "r"(word), "r"(barrier) : "memory");
}

DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void warpgroup_sync(u32 warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// TMA and wgmma reach shared memory through the async proxy, which no barrier orders against
// ordinary loads and stores. This orders the thread's earlier ones before what they do next.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A thread that touched a stage with ordinary loads or stores calls this before the stage is
// released. Without it a load can still be in flight when TMA, or another block, overwrites it.
DEVICE void finish_stage_accesses() {
  fence_async_proxy();
  if (kCluster > 1) asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __syncwarp();  // one lane releases for all
}

// Follows a wait for a barrier that other blocks signal, which by itself acquires only within the
// block. It costs no instruction.
DEVICE void acquire_from_cluster() {
  if (kCluster > 1 || kCombines)
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// True in one lane. Unlike `lane == 0`, it lets the compiler keep TMA's operands uniform.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

DEVICE u32 smem_base() {
  extern __shared__ __align__(1024) char smem[];  // the swizzle repeats every 1024 bytes
  return u32(__cvta_generic_to_shared(smem));
}

template <class T>
DEVICE T &smem_at(u32 address) {
  return *static_cast<T *>(__cvta_shared_to_generic(address));
}
