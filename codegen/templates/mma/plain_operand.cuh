// ---- mma_a in 16 bits --------------------------------------------------------------------------

// Such an operand has no scales.
template <u32 Threads>
struct GroupLoader {
  DEVICE GroupLoader(const Params &, const BlockTile &, u32) {}
  DEVICE void load(u32, int) const {}
};

// A thread's part of mma_a for one step of 16 along k.
class MmaARegisters {
 public:
  DEVICE void read(u32 stage, u32, const WarpPosition &position, int step) {
    u32 chunk = position.k_part * kWarpSteps * 2 + lane() / 16;
    u32 from = stage + MmaARows::offset(16 * position.warp + lane() % 16, chunk, 2 * step);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      u32(&to)[4] = words_[block];
      load_matrices(from + block * kBlockStride * MmaARows::kRowBytes, to[0], to[1], to[2], to[3]);
    }
  }

  DEVICE void operand(int block, int, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = words_[block][i];
  }

 private:
  u32 words_[kBlocks][4];
};
