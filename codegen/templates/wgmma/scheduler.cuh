// ---- Tile scheduler ----------------------------------------------------------------------------
// Blocks are persistent, and every warp works out the same sequence of tiles for itself.

struct Tile {
  int p, q;          // the first row of each operand
  int p_end, q_end;  // where the matrix, or the expert's rows, end
  int width;         // Q's rows that are loaded and multiplied
  int plane;         // the batch or the expert
  int first_step, steps;
  bool sole_reader;  // no other cluster needs its weights

  // Against an upper triangle k runs backwards, so that all tiles begin at the same k.
  DEVICE int k(int step) const {
    return kTileK * (kTriangular && !kKeepsLowK ? first_step + steps - 1 - step : first_step + step);
  }
};

DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// The lead side is the one that is cut into bands: the triangle's, or else the tokens'.
constexpr bool kLeadIsP = kTriangular || !kExchange;
constexpr u32 kSpanP = kTileP * kClusterP, kSpanQ = kTileQ * kClusterQ;
constexpr u32 kLeadSpan = kLeadIsP ? kSpanP : kSpanQ, kCrossSpan = kLeadIsP ? kSpanQ : kSpanP;

// The lead side's rows that a run of tiles covers.
struct Stretch {
  u32 first_tile, begin, end, plane;
};

{% include "wgmma/stretches_experts.cuh" if config.problem == "grouped" else "wgmma/stretches_dense.cuh" %}

class Scheduler {
 public:
  DEVICE explicit Scheduler(const Params &params)
      : params_(params), across_(ceil_div(kLeadIsP ? params.extent_q : params.extent_p, kCrossSpan)) {}

  DEVICE u32 round() const { return round_; }

  DEVICE bool next(Tile &tile) {
    // A triangle's tiles come longest first, and are dealt out back and forth to even the loads.
    u32 clusters = gridDim.x / kCluster, cluster = blockIdx.x / kCluster;
    u32 index = round_ * clusters + (kTriangular && round_ % 2 ? clusters - 1 - cluster : cluster);
    if (claims_tiles(params_) && round_) index = clusters + Claims::receive(round_);
    ++round_;
    Stretch stretch;
    if (!stretches_.find(params_, index, across_, stretch)) return false;
    index -= stretch.first_tile;

    // Tiles that run at the same time form a block `raster` high, and so share operands in the
    // L2. Each band starts where the last one ended.
    u32 rows = stretch.end - stretch.begin, down = ceil_div(rows, kLeadSpan);
    u32 band = index / (params_.raster * across_), within = index % (params_.raster * across_);
    u32 height = min(u32(params_.raster), down - band * params_.raster);
    u32 lead = band * params_.raster + within % height;
    u32 cross = band % 2 ? across_ - 1 - within / height : within / height;
    if (kTriangular && kKeepsLowK) lead = down - 1 - lead;

    u32 lead_row = stretch.begin + lead * kLeadSpan;
    tile.width = kTileQ;
    if (kWidths > 1) {  // share the rows evenly, and multiply no more of them than there are
      u32 units = ceil_div(rows, kWidthStep), each = units / down, wider = units % down;
      lead_row = stretch.begin + (lead * each + min(lead, wider)) * kWidthStep;
      tile.width = (each + (lead < wider)) * kWidthStep;
    }
    tile.p = (kLeadIsP ? lead_row : cross * kCrossSpan) + rank_along_p() * kTileP;
    tile.q = (kLeadIsP ? cross * kCrossSpan : lead_row) + rank_along_q() * kTileQ;
    tile.p_end = kLeadIsP ? stretch.end : params_.extent_p;
    tile.q_end = min(kLeadIsP ? params_.extent_q : int(stretch.end), tile.q + tile.width);
    tile.plane = stretch.plane, tile.sole_reader = down == 1;

    u32 first = 0, end = ceil_div(params_.k, kTileK);
    if (kTriangular && kKeepsLowK) end = min(end, ceil_div(tile.p + kTileP, kTileK));
    if (kTriangular && !kKeepsLowK) first = tile.p / kTileK;
    if (kSplitK > 1) {
      first = end * cluster_rank() / kSplitK;
      end = end * (cluster_rank() + 1) / kSplitK;
    }
    tile.first_step = first, tile.steps = end - first;
    return true;
  }

 private:
  const Params &params_;
  const u32 across_;
  u32 round_ = 0;
  Stretches stretches_;
};
