// ---- Tile scheduler: a block for each slot -----------------------------------------------------
// A cluster has top_k blocks, which compute the same outputs of one token, each with one of its
// experts. A block whose expert is not here has no tile.

class SlotScheduler {
 public:
  const u32 rank, token, m;

  DEVICE explicit SlotScheduler(const Params &params)
      : rank(blockIdx.x % params.gather.top_k),
        token(blockIdx.x / params.gather.top_k / ceil_div(params.extent_m, kTileM)),
        m(blockIdx.x / params.gather.top_k % ceil_div(params.extent_m, kTileM) * kTileM),
        params_(params) {}

  DEVICE u32 round() const { return round_; }

  DEVICE bool next(Tile &tile) {
    if (round_++) return false;
    tile.m = m, tile.m_end = params_.extent_m;
    tile.n = token * params_.gather.top_k + rank, tile.n_end = tile.n + 1, tile.width = kTileN;
    tile.plane = __shfl_sync(~0u, params_.slot_experts.of(tile.n), 0), tile.sole_reader = true;
    tile.first_step = 0, tile.steps = ceil_div(params_.k, kTileK);
    return tile.plane < params_.slot_experts.experts;
  }

 private:
  const Params &params_;
  u32 round_ = 0;
};
