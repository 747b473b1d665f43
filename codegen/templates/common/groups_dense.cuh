// One group for each matrix of a batch. A tile spans `Span` of its rows, and `across` lie side by
// side.
struct DenseGroups {
  template <bool LeadIsM, u32 Span, class Params>
  DEVICE bool find(const Params &params, u32 tile, u32 across, GroupRange &found) {
    u32 rows = LeadIsM ? params.extent_m : params.extent_n;
    u32 tiles = ceil_div(rows, Span) * across, plane = tile < tiles ? 0 : tile / tiles;
    found = {plane * tiles, 0, rows, plane};
    return plane < params.batch;
  }
};
