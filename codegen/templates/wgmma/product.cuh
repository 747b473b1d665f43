{# One matrix product's kernel, called `name`, from a WgmmaConfig called `config`. #}
// ---- Configuration -----------------------------------------------------------------------------

// What the scheduler and the epilogue, which other families share, need to know.
struct Traits {
  using Params = Parameters<{{ config.widths | length }}>;
  using Sum = {{ "double" if config.dtype == "f64" else "float" }};
  using Output = {{ {"bf16": "Bf16", "f16": "F16", "f32": "float", "f64": "double"}[config.output] }};
{% for constant, value in config.traits.items() %}
  static constexpr {{ "bool" if value is boolean else "int" }} {{ constant }} = {{ value | lower }};
{% endfor %}
};

{% for constant in config.traits %}
constexpr auto {{ constant }} = Traits::{{ constant }};
{% endfor %}
{% for constant, value in config.constants.items() %}
constexpr {{ "bool" if value is boolean else "int" }} {{ constant }} = {{ value | lower }};
{% endfor %}
constexpr int kMulticast = kClusterM * kClusterN, kCluster = kMulticast * kSplitK;  // blocks
constexpr u16 kOneBits = {{ "0x3C00" if config.dtype == "f16" else "0x3F80" }};

// Shared memory: the stages, the epilogue's scratch, the barriers, the dynamic scheduler's slots,
// and the stages' scales.
constexpr u32 kStageBytes = {{ config.stage_bytes }}, kScratchAt = kStages * kStageBytes;
constexpr u32 kBarriersAt = kScratchAt + {{ config.scratch_bytes }};
constexpr u32 kSchedulerAt = kBarriersAt + {{ config.pipeline_barrier_bytes }}, kScalesAt = kBarriersAt + {{ config.barrier_bytes }};

struct WarpPosition;
class DynamicScheduler;
using Params = Traits::Params;
using Sum = Traits::Sum;
using Output = Traits::Output;
using OutputPair = Pair<Output>;
using Cluster = ClusterPosition<Traits>;
using Tile = WorkTile<Traits>;
{% if config.combines %}
using Scheduler = class SlotScheduler;
{% else %}
using Scheduler = TileScheduler<Traits, {{ "ExpertGroups<%s>" % config.in_layer | lower if config.problem == "grouped" else "DenseGroups" }}, DynamicScheduler>;
{% endif %}
using Epilogue = LinearEpilogue<Traits, WarpPosition, !kRunsAhead>;

{% for part in config.parts %}
{% include part %}

{% endfor %}
// ---- Kernel ------------------------------------------------------------------------------------

{% if not (config.combines or config.runs_ahead) %}
DEVICE void consume(const Params &params, const WarpPosition &position) {
  Scheduler scheduler(params);
  PipelineState pipeline;
  Store store;
  Tile tile;
  for (u32 number = 0; scheduler.next(tile); ++number) {
    if (kPingPong && number % 2 != position.warpgroup) {
      pipeline.skip(tile.steps);
      continue;
    }
    Epilogue epilogue(params, position, tile);
    Accumulators sums;
    position.wait_for_mainloop(number);
    multiply(sums, position, tile, pipeline);
{% if config.split_k > 1 %}
    reduce_partials(sums, tile);
    store.write(params, position, tile, epilogue, sums);
    break;  // the grid has a cluster for every tile
{% else %}
    store.write(params, position, tile, epilogue, sums);
    __syncwarp();  // without it ptxas keeps wgmma's descriptors in per-thread registers
{% endif %}
  }
  store.drain();
}

{% endif %}
extern "C" __global__ void __launch_bounds__(kThreads, 1)
{% if config.sharers * config.split_k > 1 %}
__cluster_dims__(kCluster, 1, 1)
{% endif %}
{{ name }}(const __grid_constant__ Params params) {
  constexpr u32 kProducer = 4 * kConsumers;
  u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (warp == kProducer && elected()) {
    prefetch_map(params.mma_a);
    if (!kGathers) prefetch_map(params.mma_b[kWidths - 1]), prefetch_map(params.mma_b_edge);
    if (!kGated) prefetch_map(params.mma_a_edge);
  }
  if (warp == 2 && DynamicScheduler::enabled(params) && elected()) DynamicScheduler::init();
  if (warp == 0 && elected()) PipelineState::init();
{% if config.staged_store %}
  if (warp == 1 && elected()) prefetch_map(params.store);
{% elif config.quantizes and config.cluster_m > 1 %}
  if (warp == 1 && elected()) Store::init();
{% endif %}
  // Under a dependent launch, everything so far has overlapped the kernel before this one.
  bool weights_early = kInLayer && params.weights_early;
  if (!weights_early) await_previous_kernel();

  if (warp >= kProducer) {
{% if config.register_split %}
    asm volatile("setmaxnreg.dec.sync.aligned.u32 {{ config.register_split[0] }};");
{% endif %}
    if (warp < kProducer + kProducers) {
      produce(params, kProducers > 1 ? warp - kProducer : 0);
    } else {
      PipelineState::await_init();
      if (weights_early) await_previous_kernel();
    }
    if (kPartialsInStages) cluster_arrive();
    if (kSplitK > 1 || kCombines) cluster_wait();
  } else {
    PipelineState::await_init();
{% if config.register_split %}
    asm volatile("setmaxnreg.inc.sync.aligned.u32 {{ config.register_split[1] }};");
{% endif %}
    if (weights_early) await_previous_kernel();
    if (DynamicScheduler::enabled(params) && blockIdx.x == 0 && warp == 0) {
      DynamicScheduler::open_early(*params.counter);
      __syncwarp();
    }
    consume(params, WarpPosition(warp));
  }
}
{% if config.dtype == "f32" %}

extern "C" __global__ void __launch_bounds__(kSplitThreads)
{{ name }}_prepare(const SplitParameters job) {
  split_mma_b(job);
}
{% if config.problem == "trmm" %}

{% include "common/triangle_repair.h" %}

{% include "common/triangle_repair.cuh" %}

extern "C" __global__ void {{ name }}_repair(TriangleRepair job) {
  job.low_k = kKeepsLowK, job.unit = kUnitDiagonal;
  repair_triangle<1>(job);
}
{% endif %}
{% elif config.block_scales and not config.in_layer %}

extern "C" __global__ void __launch_bounds__(kQuantizeThreads)
{{ name }}_prepare(const QuantizeParameters job) {
  quantize_blocks<Output>(job);
}
{% endif %}

extern "C" {
__device__ KernelInfo {{ name }}_info = {
    kThreads, {{ config.smem_bytes }}, kSize, sizeof(Output), kTileM, kTileN, kTileK,
    kClusterM, kClusterN, kSplitK, kWidths, kExchange, kMmaAKMajor, {{ config.k_major[1] | lower }}, {{ config.staged_store | lower }},
    kPartsB == 2, kTriangular, kGrouped, kHasBias, kHasSource, kHasScales, kBlockScales, kGated,
    kInterleaved, kGathers, {{ "true, kHasZeros" if config.packed else "false, false" }},
    {{ config.quantizes | lower }}, kCombines};
}
