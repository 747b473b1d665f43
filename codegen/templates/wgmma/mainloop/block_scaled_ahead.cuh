// ---- Main loop: block-scaled fp8, one product ahead --------------------------------------------
// A consumer waits for each product of 128 of k, scales it and adds it to the total. The tensor
// cores stay busy only if it is back with its next product before the other consumer's has ended,
// and the wait and the additions alone take about that long. So nothing else stands between two
// products. The next stage's barrier, descriptors and scales, and the search for the next tile, are
// all done while a product runs, and a tile is stored during the next one's first product.
//
// On an H100 these were 3 to 15% slower: scales that consumers read from global memory, mma_a in
// registers, and two products of 64 columns in flight. Scales that spare warps multiply beforehand
// gained nothing.

// A stage is multiplied in parts: each of a consumer's blocks of rows, in one or two halves.
constexpr int kPartWidth = kTileN / kHalves;

// A stage's scales: of a thread's two rows in each block, and of the two halves' weights.
struct ThreadScales {
  float2 of_rows[kBlocks], of_halves;

  DEVICE void read(const WarpPosition &position, u32 stage) {
    u32 pairs = StageScales::tokens(stage, 0) + 4 * StageScales::place(position.row(0, 0));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      of_rows[block] = load_scale_pair(pairs + 4 * kBlockStride * block);
    }
    of_halves = load_scale_pair(StageScales::weights(stage, 0));
  }
};

class Mainloop {
 public:
  DEVICE Mainloop(const Params &params, const WarpPosition &position)
      : position_(position), descriptors_(position, pipeline_) {
    alpha_ = __shfl_sync(~0u, float(params.alpha), 0);  // or ptxas would convert it in every step
    fence_registers<kPartWidth>(partial_);
    ThreadScales scales;
    pipeline_.wait_full(), scales.read(position_, pipeline_.stage);
    start(0);
    set_factors(scales);
  }

  // The tile's first product is under way. `find_next()` says whether another tile follows.
  // Blocks beyond an expert's last row are left out.
  template <int Blocks = kBlocks, class FindNext>
  DEVICE void multiply(Accumulators &sums, const Tile &tile, FindNext find_next) {
    if constexpr (kSkipsBlocks && Blocks > 1) {
      if (tile.m + position_.first_row + kBlockStride * (Blocks - 1) >= tile.m_end) {
        return multiply<Blocks - 1>(sums, tile, find_next);
      }
    }
    clear(sums);
#pragma unroll 1
    for (int step = 1; step < tile.steps; ++step) multiply_stage<Blocks>(sums, [] { return true; });
    multiply_stage<Blocks>(sums, find_next);
  }

  DEVICE void drain() const { mma_wait<0>(); }

 private:
  template <int Blocks, class Continues>
  DEVICE void multiply_stage(Accumulators &sums, Continues continues) {
    constexpr int kLast = Blocks * kHalves - 1;
    const PipelineState current = pipeline_;
#pragma unroll
    for (int part = 0; part < kLast; ++part) await(), add(sums, part), start(part + 1);
    bool more = continues();
    pipeline_.advance(), descriptors_.follow(pipeline_);
    ThreadScales scales = {};
    if (more) pipeline_.wait_full(), scales.read(position_, pipeline_.stage);
    await();
    current.release();
    add(sums, kLast);
    if (more) start(0);
    set_factors(scales);
  }

  DEVICE void start(int part) {
    Descriptors half = descriptors_;
    half.b += MmaBTile::offset(part % kHalves * kPartWidth, 0) / 16;
    mma_fence();
#pragma unroll
    for (int k = 0; k < 128; k += kMmaK) {
      multiply_slice<kPartWidth>(partial_, half, part / kHalves, k, k);
    }
    mma_commit();
  }

  DEVICE void await() { mma_wait<0>(), fence_registers<kPartWidth>(partial_); }

  // The loop carries these into the next stage. Given the scales instead, ptxas would multiply them
  // after the wait.
  DEVICE void set_factors(const ThreadScales &scales) {
#pragma unroll
    for (int part = 0; part < kBlocks * kHalves; ++part) {
      float2 rows = scales.of_rows[part / kHalves];
      float half = (part % kHalves ? scales.of_halves.y : scales.of_halves.x) * alpha_;
      factors_[part] = {rows.x * half, rows.y * half};
    }
  }

  DEVICE void add(Accumulators &sums, int part) const {
#pragma unroll
    for (int i = 0; i < kPartWidth / 2; ++i) {
      float &sum = sums[part / kHalves][part % kHalves * kPartWidth / 2 + i];
      sum = fmaf(partial_[i], i / 2 % 2 ? factors_[part].y : factors_[part].x, sum);
    }
  }

  const WarpPosition &position_;
  float alpha_;
  PipelineState pipeline_;
  Descriptors descriptors_;
  float2 factors_[kBlocks * kHalves];
  BlockSums partial_ = {};
};

DEVICE void consume(const Params &params, const WarpPosition &position) {
  Scheduler scheduler(params);
  Tile next;
  bool more = scheduler.next(next);
  if (!more) return;
  Mainloop mainloop(params, position);
  Store store;
  do {
    const Tile tile = next;
    Epilogue epilogue(params, position, tile);
    Accumulators sums;
    mainloop.multiply(sums, tile, [&] { return more = scheduler.next(next); });
    store.write(params, position, tile, epilogue, sums);
    __syncwarp();  // without it ptxas keeps wgmma's descriptors in per-thread registers
  } while (more);
  mainloop.drain(), store.drain();
}
