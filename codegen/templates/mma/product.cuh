{# One matrix product's kernel, called `name`, from an MmaConfig called `config`. In an expert layer,
   `gated` says that it is the first of the two. #}
// ---- Configuration -----------------------------------------------------------------------------

// What the scheduler and the epilogue, which other families share, need to know.
struct Traits {
  using Params = Parameters;
  using Sum = float;
  using Output = {{ "Bf16" if config.dtype == "bf16" else "F16" }};
{% for constant, value in config.traits(gated).items() %}
  static constexpr {{ "bool" if value is boolean else "int" }} {{ constant }} = {{ value | lower }};
{% endfor %}
};

{% for constant in config.traits(gated) %}
constexpr auto {{ constant }} = Traits::{{ constant }};
{% endfor %}
{% for constant, value in config.constants.items() %}
constexpr {{ "bool" if value is boolean else "int" }} {{ constant }} = {{ value | lower }};
{% endfor %}

struct WarpTraits : Traits {
  static constexpr int kTileN = kWarpN;
};

struct RoundRobin {
  static DEVICE bool enabled(const Parameters &) { return false; }
  static DEVICE u32 receive(u32) { return 0; }
};

struct WarpPosition;
using Params = Parameters;
using Sum = Traits::Sum;
using Output = Traits::Output;
using OutputPair = Pair<Output>;
using Cluster = ClusterPosition<Traits>;
using BlockTile = WorkTile<Traits>;
using Tile = WorkTile<WarpTraits>;
using Scheduler = TileScheduler<Traits, {{ "DenseGroups" if config.problem == "gemm" else "ExpertGroups<%s>" % (config.problem == "moe") | lower }}, RoundRobin>;
using Epilogue = LinearEpilogue<WarpTraits, WarpPosition>;

{% for part in config.parts(gated) %}
{% include part %}

{% endfor %}
// ---- Kernel ------------------------------------------------------------------------------------

extern "C" __global__ void __launch_bounds__(kThreads, 1)
{{ name }}(const __grid_constant__ Params params) {
  WarpPosition position;
  Scheduler scheduler(params);
  for (BlockTile tile; scheduler.next(tile);) {
    Tile own = position.part_of(tile);
{% if config.split_k == 1 %}
    Epilogue epilogue(params, position, own);
{% endif %}
    Accumulators sums = {};
    multiply(sums, params, position, tile);
    reduce_warps(sums, position, own);
{% if config.split_k == 1 %}
    if (!position.k_part) {{ "Store" if gated else "WideStore" }}().write(params, position, own, epilogue, sums);
{% else %}
    if (!position.k_part) write_part(part_of_block(params, blockIdx.x), sums, own);
    break;
{% endif %}
  }
}
{% if config.split_k > 1 %}

// It follows with the same grid, and a tile's blocks share its fragments. It is a kernel of its own
// because no block could tell that it is the last: a workspace may hold anything, so no counter.
extern "C" __global__ void __launch_bounds__(kTileThreads, 1)
{{ name }}_reduce(const __grid_constant__ Params params) {
  WarpPosition position;
  BlockTile tile;
  if (!Scheduler(params).next(tile)) return;
  Tile own = position.part_of(tile);
  Epilogue epilogue(params, position, own);
  Accumulators sums = {};
  const float4 *parts = part_of_block(params, blockIdx.x - Cluster::rank());
  add_parts<kSplitK, kSplitK>(sums, parts, own, Cluster::rank());
  {{ "Store" if gated else "WideStore" }}().write(params, position, own, epilogue, sums);
}
{% endif %}
