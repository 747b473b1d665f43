// The arrays that a PtrArray kernel reads, one entry a group, at the start of the workspace.
struct GroupTables {
  using Size = cute::Shape<int, int, int>;
  static constexpr size_t kTensorMapAlignment = 128;

  const void **a, **b, **c, **d;
  const float **scale_a, **scale_b;
  int64_t *lda, *ldb, *ldc, *ldd;  // a group's CuTe stride holds nothing but this number
  Size *sizes;
  void *rest;  // the kernel's own workspace

  static size_t bytes(int groups) { return groups * (10 * 8 + sizeof(Size)) + kTensorMapAlignment; }

  GroupTables(void *workspace, int groups)
      : a(static_cast<const void **>(workspace)), b(a + groups), c(b + groups), d(c + groups),
        scale_a(reinterpret_cast<const float **>(d + groups)), scale_b(scale_a + groups),
        lda(reinterpret_cast<int64_t *>(scale_b + groups)), ldb(lda + groups), ldc(ldb + groups),
        ldd(ldc + groups), sizes(reinterpret_cast<Size *>(ldd + groups)),
        rest(reinterpret_cast<void *>(
            (uintptr_t(workspace) + bytes(groups)) & ~(kTensorMapAlignment - 1))) {}
};

// Fills the tables on the device, so that the offsets may change between replays of a graph.
#ifdef __CUDACC__
extern "C" __global__ void describe_groups(
    tiletune_arguments call, GroupTables tables, int input_bytes, int output_bytes, bool exchange) {
  int group = blockIdx.x * blockDim.x + threadIdx.x;
  if (group >= call.groups) return;
  tiletune_product p = call.product;
  if (call.products) {
    p = call.products[group];
  } else {
    int first = min(max(group ? call.offsets[group - 1] : 0, 0), p.m);
    p.m = max(min(call.offsets[group], p.m) - first, 0);
    p.a = static_cast<const char *>(p.a) + first * p.lda * input_bytes;
    p.b = static_cast<const char *>(p.b) + group * call.stride_b * input_bytes;
    p.c = static_cast<const char *>(p.c) + first * p.ldc * output_bytes;
    p.d = static_cast<char *>(p.d) + first * p.ldd * output_bytes;
    tables.scale_a[group] = call.scale_a + (call.scale_step ? first : 0);
    tables.scale_b[group] = call.scale_b + int64_t(group) * (call.scale_step ? p.n : 1);
  }
  if (call.beta == 0) p.c = p.d, p.ldc = p.ldd;
  if (exchange) p = exchanged(p);
  tables.sizes[group] = {p.m, p.n, p.k};
  tables.a[group] = p.a, tables.lda[group] = p.lda;
  tables.b[group] = p.b, tables.ldb[group] = p.ldb;
  tables.c[group] = p.c, tables.ldc[group] = p.ldc;
  tables.d[group] = p.d, tables.ldd[group] = p.ldd;
}
#endif
