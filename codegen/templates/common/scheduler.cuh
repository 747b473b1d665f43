// ---- Tile scheduler ----------------------------------------------------------------------------
// Blocks are persistent, and every warp works out the same sequence of tiles for itself.
//
// m and n are the sides of the MMA instruction. They are D's rows and columns, or its columns and
// rows under T::kExchange. `T` is the kernel's traits, which name the constants used here.
//
// Tiles are not assigned to GPCs by hand, which gained about 1% at most. Without a cluster the GPU
// already puts neighbouring blocks in one GPC, and scattering them loses up to 25%.

// A block's place among those that share a tile's operands, or split its k.
template <class T>
struct ClusterPosition {
  static constexpr u32 kSize = T::kClusterM * T::kClusterN * T::kSplitK;

  static DEVICE u32 rank() { return blockIdx.x % kSize; }
  static DEVICE u32 rank_m() { return rank() % T::kClusterM; }
  static DEVICE u32 rank_n() { return rank() / T::kClusterM % T::kClusterN; }
};

template <class T>
struct WorkTile {
  int m, n;          // the first row of each operand
  int m_end, n_end;  // where the matrix, or the expert's rows, end
  int width;         // the rows on the n side that are loaded and multiplied
  int plane;         // the batch or the expert
  int first_step, steps;
  bool sole_reader;  // no other cluster needs its weights

  // Against an upper triangle k runs backwards, so that all tiles begin at the same k. Blocks
  // that start at different k no longer share lines in the L2, and lose up to 19%.
  DEVICE int k(int step) const {
    constexpr bool kBackwards = T::kTriangular && !T::kKeepsLowK;
    return T::kTileK * (kBackwards ? first_step + steps - 1 - step : first_step + step);
  }
};

// The rows of one matrix of a batch, or of one expert, and the number of their first tile.
struct GroupRange {
  u32 first_tile, begin, end, plane;
};

// `Groups` finds the group that a tile belongs to. `Dynamic` can hand out tile numbers at run time
// in place of the round-robin order; it has enabled(params) and receive(round).
template <class T, class Groups, class Dynamic>
class TileScheduler {
 public:
  using Params = typename T::Params;

  DEVICE explicit TileScheduler(const Params &params)
      : params_(params),
        across_(ceil_div(kLeadIsM ? params.extent_n : params.extent_m, kCrossSpan)) {}

  DEVICE u32 round() const { return round_; }

  DEVICE bool next(WorkTile<T> &tile) {
    // A triangle's tiles come longest first, and go to the clusters back and forth to even the
    // loads.
    u32 clusters = gridDim.x / Cluster::kSize, cluster = blockIdx.x / Cluster::kSize;
    u32 index =
        round_ * clusters + (T::kTriangular && round_ % 2 ? clusters - 1 - cluster : cluster);
    if (Dynamic::enabled(params_) && round_) index = clusters + Dynamic::receive(round_);
    ++round_;
    GroupRange group;
    if (!groups_.template find<kLeadIsM, kLeadSpan>(params_, index, across_, group)) return false;
    index -= group.first_tile;

    // Tiles that run at the same time form a band `raster` high, and so share operands in the L2.
    // Each band starts where the last one ended.
    u32 rows = group.end - group.begin, down = ceil_div(rows, kLeadSpan);
    u32 band = index / (params_.raster * across_), within = index % (params_.raster * across_);
    u32 height = min(u32(params_.raster), down - band * params_.raster);
    u32 lead = band * params_.raster + within % height;
    u32 cross = band % 2 ? across_ - 1 - within / height : within / height;
    if (T::kTriangular && T::kKeepsLowK) lead = down - 1 - lead;

    u32 lead_row = group.begin + lead * kLeadSpan;
    tile.width = T::kTileN;
    if (T::kWidths > 1) {  // share the rows evenly, and multiply no more of them than there are
      u32 units = ceil_div(rows, T::kWidthStep), each = units / down, wider = units % down;
      lead_row = group.begin + (lead * each + min(lead, wider)) * T::kWidthStep;
      tile.width = (each + (lead < wider)) * T::kWidthStep;
    }
    tile.m = (kLeadIsM ? lead_row : cross * kCrossSpan) + Cluster::rank_m() * T::kTileM;
    tile.n = (kLeadIsM ? cross * kCrossSpan : lead_row) + Cluster::rank_n() * T::kTileN;
    tile.m_end = kLeadIsM ? group.end : params_.extent_m;
    tile.n_end = min(kLeadIsM ? params_.extent_n : int(group.end), tile.n + tile.width);
    tile.plane = group.plane, tile.sole_reader = down == 1;

    u32 first = 0, end = ceil_div(params_.k, T::kTileK);
    if (T::kTriangular && T::kKeepsLowK) end = min(end, ceil_div(tile.m + T::kTileM, T::kTileK));
    if (T::kTriangular && !T::kKeepsLowK) first = tile.m / T::kTileK;
    if (T::kSplitK > 1) {
      first = end * Cluster::rank() / T::kSplitK;
      end = end * (Cluster::rank() + 1) / T::kSplitK;
    }
    tile.first_step = first, tile.steps = end - first;
    return true;
  }

 private:
  using Cluster = ClusterPosition<T>;

  // The lead side is the one that is cut into groups and bands: the triangle's, or else the
  // tokens'.
  static constexpr bool kLeadIsM = T::kTriangular || !T::kExchange;
  static constexpr u32 kSpanM = T::kTileM * T::kClusterM, kSpanN = T::kTileN * T::kClusterN;
  static constexpr u32 kLeadSpan = kLeadIsM ? kSpanM : kSpanN,
                       kCrossSpan = kLeadIsM ? kSpanN : kSpanM;

  const Params &params_;
  const u32 across_;
  u32 round_ = 0;
  Groups groups_;
};
