// One stretch for each matrix of a batch.
struct Stretches {
  DEVICE bool find(const Params &params, u32 tile, u32 across, Stretch &found) {
    u32 rows = kLeadIsP ? params.extent_p : params.extent_q;
    u32 tiles = ceil_div(rows, kLeadSpan) * across, plane = tile < tiles ? 0 : tile / tiles;
    found = {plane * tiles, 0, rows, plane};
    return plane < params.batch;
  }
};
