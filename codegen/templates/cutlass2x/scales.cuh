// What the epilogue needs to find the scales of a tile.
struct Scales {
  const float *a, *b;
  const int32_t *offsets;  // of experts, or null
  const void *d;
  int64_t ldd;
  int step, groups;
};

// Multiplies each sum by the scales of its row and its column while it is still in the tensor
// cores' registers, and hands the tile on to CUTLASS's epilogue.
template <class Stock, bool Transposed>
struct ScaledEpilogue : Stock {
  using Tiles = typename Stock::OutputTileIterator;
  using Element = typename Tiles::Element;
  using Warp = typename Stock::WarpMmaOperator::Shape;

  struct OutputOp : Stock::OutputOp {
    struct Params : Stock::OutputOp::Params {
      Scales scales = {};
      Params() = default;
      explicit Params(const tiletune_arguments &call)
          : Stock::OutputOp::Params(float(call.alpha), float(call.beta)),
            scales{call.scale_a, call.scale_b, call.offsets, call.product.d, call.product.ldd,
                   call.scale_step, call.groups} {}
    };
    Scales scales;
    __device__ OutputOp(const Params &params) : Stock::OutputOp(params), scales(params.scales) {}
  };

  // The kernel tells only this iterator which tile a block has.
  struct OutputTileIterator : Tiles {
    const Element *data;
    cutlass::MatrixCoord extent, origin;
    __device__ OutputTileIterator(const typename Tiles::Params &params, Element *data,
                                  cutlass::MatrixCoord extent, int thread,
                                  cutlass::MatrixCoord origin, const int * = nullptr)
        : Tiles(params, data, extent, thread, origin), data(data), extent(extent), origin(origin) {}
  };

  using Stock::Stock;

  __device__ void operator()(const OutputOp &op, const OutputTileIterator &d,
                             typename Stock::AccumulatorTile sums, const OutputTileIterator &c) {
    Scales scales = op.scales;
    if (scales.offsets) move_to_expert(scales, d);
    const float *of_rows = Transposed ? scales.b : scales.a;
    const float *of_columns = Transposed ? scales.a : scales.b;

    // An instruction leaves a lane two neighbouring columns, of two rows that are 8 apart.
    constexpr int kDown = Warp::kM / 16;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int top = d.origin.row() + warp % Stock::WarpCount::kM * Warp::kM + lane / 4;
    int left = d.origin.column() + warp / Stock::WarpCount::kM % Stock::WarpCount::kN * Warp::kN +
               lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < int(Stock::AccumulatorTile::kElements); ++i) {
      int row = min(top + i / 4 % kDown * 16 + i / 2 % 2 * 8, d.extent.row() - 1);
      int column = min(left + i / 4 / kDown * 8 + i % 2, d.extent.column() - 1);
      sums[i] *= __ldg(of_rows + row * scales.step) * __ldg(of_columns + column * scales.step);
    }
    Stock::operator()(op, static_cast<const Tiles &>(d), sums, static_cast<const Tiles &>(c));
  }

 private:
  // A group's place in D gives its first row, and the experts that end by then give its number.
  __device__ static void move_to_expert(Scales &scales, const OutputTileIterator &d) {
    int first_row = (d.data - static_cast<const Element *>(scales.d)) / scales.ldd, ended = 0;
    for (int group = threadIdx.x % 32; group < scales.groups; group += 32) {
      ended += scales.offsets[group] <= first_row;
    }
    int64_t expert = __reduce_add_sync(~0u, ended);
    int n = Transposed ? d.extent.row() : d.extent.column();
    scales.a += first_row * scales.step;
    scales.b += expert * (scales.step ? n : 1);
  }
};
