// ---- Instructions ------------------------------------------------------------------------------

// Keeps a value in its register, where the compiler would work it out anew for every stage.
DEVICE u32 pinned(u32 value) {
  asm volatile("mov.b32 %0, %0;" : "+r"(value));
  return value;
}

// As one instruction: the compiler would keep each offset in two registers.
DEVICE const char *chunk_at(const char *start, u32 chunks) {
  asm volatile("mad.wide.u32 %0, %1, 16, %0;" : "+l"(start) : "r"(chunks));
  return start;
}

// `copy_async<16>` under a predicate. Behind an `if`, its addresses would be worked out anew each time.
DEVICE void copy_if(bool wanted, u32 to, const void *from, bool exists) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0;"
               " @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
               :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0), "r"(u32(wanted)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the newest `Pending`.
template <int Pending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

// Adds the product of 16 rows by 8 columns, over 16 of k, to a fragment's four sums.
DEVICE void mma(float *sums, const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.{{ config.dtype }}.{{ config.dtype }}.f32"
      " { %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
