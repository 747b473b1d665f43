// The instruction's width is part of its opcode, so each width has a loop of its own.
template <int Width = kTileN>
DEVICE void multiply(Accumulators &sums, const WarpPosition &position, const Tile &tile,
                     PipelineState &pipeline) {
  if constexpr (Width > kWidthStep) {
    if (tile.width < Width) return multiply<Width - kWidthStep>(sums, position, tile, pipeline);
  }
  multiply_width<Width>(sums, position, tile, pipeline);
}
