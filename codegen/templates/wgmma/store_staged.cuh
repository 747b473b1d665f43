// ---- Store: through shared memory and TMA ------------------------------------------------------
// A consumer fills one 64x64 buffer while TMA drains the other, and is back in its main loop
// before the last one has left.

class Store {
 public:
  DEVICE void write(const Params &params, const Seat &seat, const Tile &tile,
                    const Finisher &finisher, Sums &sums) {
#pragma unroll
    for (int first = 0; first < kOctets; first += 8) {
      if (tile.q + 8 * first >= tile.q_end) break;
      int octets = min(8, kOctets - first);
#pragma unroll
      for (int octet = 0; octet < 8; ++octet) {
        if (octet < octets) finisher.apply(sums, first + octet);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        u32 buffer = smem_base() + kScratchAt + (2 * seat.warpgroup + side_) * kBufferBytes;
        side_ ^= 1;
        bool narrow_tail = !kExchange && octets < 8;
        // Waits count this thread's own stores, so they hold up only the one that sends them.
        asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
        warpgroup_sync(seat.warpgroup);
        fill(buffer, seat, &sums[block][4 * first], octets, narrow_tail);
        publish_to_async();
        warpgroup_sync(seat.warpgroup);
        int p = tile.p + seat.first_row + 64 * block, q = tile.q + 8 * first;
        if (seat.warp == 0 && elected()) {
          if (p < tile.p_end) {
            send(narrow_tail ? params.store_tail : params.store, buffer, kExchange ? q : p,
                 kExchange ? tile.q_end : tile.p_end, kExchange ? p : q, kGrouped ? 0 : tile.plane);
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
  static DEVICE void fill(u32 buffer, const Seat &seat, const Sum *sums, int octets, bool packed) {
    u32 half = lane() / 8 % 2, second = lane() / 16;
#pragma unroll
    for (int octet = 0; octet < 8; octet += 2) {
      if (octet >= octets) break;
      u32 row = lane() % 8 + (kExchange ? 8 * (octet + second) : 16 * seat.warp + 8 * half);
      u32 vector = kExchange ? 2 * seat.warp + half : octet + second;
      u32 to = buffer + 16 * (packed ? row * octets + vector : row * 8 + (vector ^ lane() % 8));
      auto pair = [&](int i) {
        return narrow(sums[4 * octet + 2 * i], sums[4 * octet + 2 * i + 1]).whole;
      };
{% set trans = ".trans" if config.exchange else "" %}
      if (octet + 1 < octets) {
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
  static DEVICE void send(const TensorMap &map, u32 buffer, int row, int end, int column, int plane) {
    int rows = min(kStoreRows, end - row);
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, { %2, %3, %4, %5 }], [%1];"
        ::"l"(&map), "r"(buffer), "r"(column), "r"(kStoreRows - rows), "r"(row + rows), "r"(plane)
        : "memory");
  }

  u32 side_ = 0;
};
