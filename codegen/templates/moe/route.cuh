// ---- Routing: a counting sort of the slots by expert -------------------------------------------
// The grid is one cluster, whose blocks each count a part of the slots. The order of one expert's
// rows varies between launches, but no row's result depends on where it lies.

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

DEVICE int count_in_block(const int *count, u32 rank) {
  int value;
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.s32 %0, [at]; }"
               : "=r"(value) : "r"(u32(__cvta_generic_to_shared(count))), "r"(rank) : "memory");
  return value;
}

// The sum of the values of this lane and those before it.
DEVICE int scan_warp(int value) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    int before = __shfl_up_sync(~0u, value, distance);
    if (lane() >= distance) value += before;
  }
  return value;
}

// Without `InCluster` the grid is one block, which any GPU can run.
template <bool InCluster>
DEVICE void route(const RouteParameters &job) {
  __shared__ int counts[kRouteThreads], first_rows[kRouteThreads], warp_totals[32];
  int expert = threadIdx.x, first = blockIdx.x * kRouteThreads + threadIdx.x;
  int stride = gridDim.x * kRouteThreads;
  bool clustered = InCluster && gridDim.x > 1;
  await_previous_kernel();
  counts[expert] = 0;
  __syncthreads();
#pragma unroll 4
  for (int slot = first; slot < job.slots; slot += stride) {
    job.rows[slot] = atomicAdd(&counts[job.ids.of(slot)], 1);  // its place within this block
  }
  clustered ? sync_cluster() : __syncthreads();

  int total = counts[expert], in_earlier_blocks = 0;
  if (clustered && expert <= job.ids.experts) {
#pragma unroll
    for (u32 rank = 0; rank < kRouteCluster; ++rank) {
      int count = rank == blockIdx.x ? 0 : count_in_block(&counts[expert], rank);
      total += count, in_earlier_blocks += rank < blockIdx.x ? count : 0;
    }
  }
  int end = scan_warp(total);
  if (lane() == 31) warp_totals[threadIdx.x / 32] = end;
  __syncthreads();
  end += __reduce_add_sync(~0u, lane() < threadIdx.x / 32 ? warp_totals[lane()] : 0);
  first_rows[expert] = end - total + in_earlier_blocks;
  if (blockIdx.x == 0 && expert < job.ids.experts) job.offsets[expert] = end;
  clustered ? sync_cluster() : __syncthreads();  // no block leaves while another reads its counts

#pragma unroll 4
  for (int slot = first; slot < job.slots; slot += stride) {
    int row = job.rows[slot] + first_rows[job.ids.of(slot)];
    job.rows[slot] = row, job.tokens[row] = slot / job.top_k;
  }
}
