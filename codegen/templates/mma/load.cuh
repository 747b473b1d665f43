// ---- Loading a stage ---------------------------------------------------------------------------

using MmaARows = StageRows<0, kTileM, kTileK * kMmaABits / 8>;
using MmaBRows = StageRows<kMmaBAt, kTileN, kTileK * 2>;

// A thread copies the same chunk of several rows. A row that does not exist is left as it is, since
// it reaches only outputs that do not exist either. Beyond the end of k, a row is zeros.
template <class Layout>
class RowLoader {
 public:
  // `source(row)` is the operand's row for a row of the tile, of which `rows` exist.
  template <class Source>
  DEVICE RowLoader(const Rows &operand, const BlockTile &tile, int rows, Source source)
      : next_(operand.data + tile.plane * operand.plane_bytes +
              u64(tile.first_step) * Layout::kRowBytes + 16 * chunk()),
        first_(pinned(Layout::offset(row(0), chunk()))) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      bool exists = row(pass) < min(rows, int(Layout::kRows));
      starts_[pass] = pinned(exists ? source(row(pass)) * operand.row_chunks : kNone);
    }
  }

  // Starts one of the kLoadParts parts of the next stage's copies, unless it is not `needed`.
  DEVICE void load_part(u32 stage, int part, int k_left, bool needed) {
    bool exists = int(chunk() * (kTileK / Layout::kChunks)) < k_left;
#pragma unroll
    for (int pass = part; pass < kPasses; pass += kLoadParts) {
      // The permutation repeats every 8 rows.
      u32 to = stage + (kRowsAtOnce % 8 ? Layout::offset(row(pass), chunk())
                                        : first_ + pass * kRowsAtOnce * Layout::kRowBytes);
      if (kLoadParts > 1) {
        copy_if(starts_[pass] < (needed ? kNone : 0), to, chunk_at(next_, starts_[pass]), exists);
      } else if (starts_[pass] != kNone) {
        copy_async<16>(to, next_ + 16 * u64(starts_[pass]), exists);
      }
    }
    if (part == kLoadParts - 1) next_ += Layout::kRowBytes;
  }

 private:
  static constexpr u32 kNone = ~0u, kRowsAtOnce = kThreads / Layout::kChunks;
  static constexpr int kPasses = (Layout::kRows + kRowsAtOnce - 1) / kRowsAtOnce;

  static DEVICE u32 chunk() { return threadIdx.x % Layout::kChunks; }
  static DEVICE int row(int pass) { return threadIdx.x / Layout::kChunks + pass * kRowsAtOnce; }

  const char *next_;
  u32 first_;            // where in a stage the first row's chunk goes
  u32 starts_[kPasses];  // of the rows in memory, in chunks
};
