// ---- Rows in shared memory ---------------------------------------------------------------------
// They are addressed by offsets from the start of the block's shared memory.

extern __shared__ __align__(1024) char smem[];

DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(smem)) + offset; }

// Starts a copy to shared memory. It writes zeros, and reads nothing, unless `exists`.
template <int Bytes>
DEVICE void copy_async(u32 to, const void *from, bool exists) {
  static_assert(Bytes == 8 || Bytes == 16);
  if (Bytes == 16) {  // a row's next stage is likely in the same line, so the L2 fetches it whole
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(exists ? 8 : 0) : "memory");
  }
}

// Lanes 8 i to 8 i + 7 each name a row of 16 bytes of matrix i. Lane l receives word l % 4 of row
// l / 4 of each matrix.
DEVICE void load_matrices(u32 from, u32 &first, u32 &second) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 { %0, %1 }, [%2];"
               : "=r"(first), "=r"(second) : "r"(shared_address(from)) : "memory");
}

DEVICE void load_matrices(u32 from, u32 &first, u32 &second, u32 &third, u32 &fourth) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
               : "r"(shared_address(from)) : "memory");
}

// An operand's part of a stage, which begins `At` bytes into it. A row's chunks of 16 bytes are
// permuted, so that one chunk of 8 neighbouring rows covers every bank once. TMA's swizzles of
// 32, 64 and 128 bytes are the same permutation.
template <u32 At, int RowCount, int RowBytes>
struct StageRows {
  static constexpr u32 kRows = RowCount, kRowBytes = RowBytes, kChunks = RowBytes / 16;

  // Of chunk `chunk + further`, where the two have no bit in common. With a constant `further`, all
  // that lies beyond the permuted bits becomes a part of the instruction.
  static DEVICE u32 offset(u32 row, u32 chunk, u32 further = 0) {
    u32 swizzle = kChunks >= 8 ? row % 8 : row * kChunks / 8 % kChunks;
    return row * RowBytes + 16 * (chunk ^ swizzle ^ further % 8) + (At + further / 8 * 128);
  }
};
