// ---- Instructions ------------------------------------------------------------------------------

extern __shared__ __align__(128) char smem[];

DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(smem)) + offset; }

// Keeps a value in its register, where the compiler would work it out anew for every stage.
DEVICE u32 pinned(u32 value) {
  asm volatile("mov.b32 %0, %0;" : "+r"(value));
  return value;
}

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

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the newest `Pending`.
template <int Pending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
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

// Adds the product of 16 rows by 8 columns, over 16 of k, to a fragment's four sums.
DEVICE void mma(float *sums, const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.{{ config.dtype }}.{{ config.dtype }}.f32"
      " { %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
{% if config.packed %}

// (a & mask) | b. Written out in C++, it costs a move of the mask each time.
DEVICE u32 mask_and_merge(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 234;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// Of pairs of 16-bit numbers. Before sm90, bf16 has neither a sum nor a product of its own.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.{{ config.dtype }}x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
{% endif %}
