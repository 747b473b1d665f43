// ---- Store: through shared memory and TMA ------------------------------------------------------
// A consumer fills one 64x64 buffer while TMA drains the other, and is back in its main loop
// before the last one has left. Sending the last tile through the idle stages, or marking the
// output evict-first, gained about 1% at most.

class Store {
 public:
  DEVICE void write(const Params &params, const WarpPosition &position, const Tile &tile,
                    const Epilogue &epilogue, Accumulators &sums) {
#pragma unroll
    for (int first = 0; first < kFragments; first += 8) {
      if (tile.n + 8 * first >= tile.n_end) break;
      int fragments = min(8, kFragments - first);
#pragma unroll
      for (int fragment = 0; fragment < 8; ++fragment) {
        if (fragment < fragments) epilogue.apply(sums, first + fragment);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        u32 buffer = smem_base() + kScratchAt + (2 * position.warpgroup + side_) * kBufferBytes;
        side_ ^= 1;
        bool narrow_tail = !kExchange && fragments < 8;
        // Waits count this thread's own stores, so they hold up only the one that sends them.
        asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
        warpgroup_sync(position.warpgroup);
        fill(buffer, position, &sums[block][4 * first], fragments, narrow_tail);
        fence_async_proxy();
        warpgroup_sync(position.warpgroup);
        int m = tile.m + position.first_row + kBlockStride * block, n = tile.n + 8 * first;
        if (position.warp == 0 && elected()) {
          if (m < tile.m_end) {
            send(narrow_tail ? params.store_tail : params.store, buffer, kExchange ? n : m,
                 kExchange ? tile.n_end : tile.m_end, kExchange ? m : n, kGrouped ? 0 : tile.plane);
          }
          asm volatile("cp.async.bulk.commit_group;" ::: "memory");  // one for each buffer
        }
      }
    }
  }

  DEVICE void drain() const { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

 private:
  static constexpr u32 kBufferBytes = kStoreRows * 128;

  // Rows of D are swizzled lines, except in a tail of under 64 columns, where they are packed.
  static DEVICE void fill(u32 buffer, const WarpPosition &position, const Sum *sums, int fragments,
                          bool packed) {
    u32 half = lane() / 8 % 2, second = lane() / 16;
#pragma unroll
    for (int fragment = 0; fragment < 8; fragment += 2) {
      if (fragment >= fragments) break;
      u32 row = lane() % 8 + (kExchange ? 8 * (fragment + second) : 16 * position.warp + 8 * half);
      u32 vector = kExchange ? 2 * position.warp + half : fragment + second;
      u32 to = buffer + 16 * (packed ? row * fragments + vector : row * 8 + (vector ^ lane() % 8));
      auto pair = [&](int i) {
        return OutputPair::of(sums[4 * fragment + 2 * i], sums[4 * fragment + 2 * i + 1]).whole;
      };
{% set trans = ".trans" if config.exchange else "" %}
      if (fragment + 1 < fragments) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4{{ trans }}.shared.b16 [%0], { %1, %2, %3, %4 };"
                     ::"r"(to), "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)) : "memory");
      } else {
        asm volatile("stmatrix.sync.aligned.m8n8.x2{{ trans }}.shared.b16 [%0], { %1, %2 };"
                     ::"r"(to), "r"(pair(0)), "r"(pair(1)) : "memory");
      }
    }
  }

  // TMA clips only at the edge of a tensor, and the next expert's rows follow directly. So the
  // map sees D as windows of 64 rows, one ending at every row. We pick the window that ends where
  // our rows do, and start so far into it that the rest of the buffer falls off its edge.
  static DEVICE void send(const TensorMap &map, u32 buffer, int row, int end, int column,
                          int plane) {
    int rows = min(kStoreRows, end - row);
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, { %2, %3, %4, %5 }], [%1];"
        ::"l"(&map), "r"(buffer), "r"(column), "r"(kStoreRows - rows), "r"(row + rows), "r"(plane)
        : "memory");
  }

  u32 side_ = 0;
};
