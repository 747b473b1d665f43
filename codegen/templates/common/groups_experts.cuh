// One group for each expert. A warp holds 32 experts at a time, one in each lane, and moves on
// as the tile numbers grow.
// With `MayBeUnsorted`, a launch may give an expert for each row in place of the offsets.
template <bool MayBeUnsorted>
class ExpertGroups {
 public:
  template <bool LeadIsM, u32 Span, class Params>
  DEVICE bool find(const Params &params, u32 tile, u32 across, GroupRange &found) {
    u32 holders;
    while (!(holders = __ballot_sync(~0u, tile < end_tile_))) {
      if (seen_ >= params.batch) return false;
      read_experts<LeadIsM, Span>(params, across);
    }
    u32 holder = __ffs(holders) - 1;
    found = {__shfl_sync(~0u, first_tile_, holder), __shfl_sync(~0u, begin_, holder),
             __shfl_sync(~0u, end_, holder), seen_ - 32 + holder};
    if (MayBeUnsorted) found.plane = __shfl_sync(~0u, plane_, holder);
    return true;
  }

 private:
  template <bool LeadIsM, u32 Span, class Params>
  DEVICE void read_experts(const Params &params, u32 across) {
    // Offsets come from the caller's device memory, and must not lead outside the matrices.
    int rows = LeadIsM ? params.extent_m : params.extent_n, expert = seen_ + lane();
    begin_ = end_ = 0, plane_ = expert;
    if (MayBeUnsorted && params.slot_experts.data) {
      if (expert < params.batch) plane_ = params.slot_experts.of(expert);
      begin_ = expert,
      end_ = expert + (expert < params.batch && plane_ < params.slot_experts.experts);
    } else if (expert < params.batch) {
      begin_ = expert ? min(max(params.offsets[expert - 1], 0), rows) : 0;
      end_ = max(min(params.offsets[expert], rows), int(begin_));
    }
    u32 tiles = ceil_div(end_ - begin_, Span) * across, sum = tiles;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      u32 before = __shfl_up_sync(~0u, sum, distance);
      if (lane() >= distance) sum += before;
    }
    end_tile_ = __shfl_sync(~0u, end_tile_, 31) + sum;
    first_tile_ = end_tile_ - tiles;
    seen_ += 32;
  }

  u32 seen_ = 0, first_tile_ = 0, end_tile_ = 0, begin_ = 0, end_ = 0, plane_ = 0;
};
