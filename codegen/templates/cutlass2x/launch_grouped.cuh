// The arrays that GemmGrouped reads, one entry a group, laid out in the workspace.
struct GroupTables {
  static constexpr size_t kBytesPerGroup = 8 * 8 + sizeof(cutlass::gemm::GemmCoord);

  const void **a, **b, **c, **d;
  int64_t *lda, *ldb, *ldc, *ldd;
  cutlass::gemm::GemmCoord *sizes;

  GroupTables(void *workspace, int groups)
      : a(static_cast<const void **>(workspace)), b(a + groups), c(b + groups), d(c + groups),
        lda(reinterpret_cast<int64_t *>(d + groups)), ldb(lda + groups), ldc(ldb + groups),
        ldd(ldc + groups), sizes(reinterpret_cast<cutlass::gemm::GemmCoord *>(ldd + groups)) {}
};

// Fills the tables on the device, so that the offsets may change between replays of a graph.
template <class ElementA, class ElementB, class ElementC, bool RowMajorA>
__global__ void describe_groups(tiletune_arguments call, GroupTables tables) {
  int group = blockIdx.x * blockDim.x + threadIdx.x;
  if (group >= call.groups) return;
  tiletune_product p = call.product;
  if (call.products) {
    p = call.products[group];
  } else {
    int first = min(max(group ? call.offsets[group - 1] : 0, 0), p.m);
    p.m = max(min(call.offsets[group], p.m) - first, 0);
    p.a = static_cast<const ElementA *>(p.a) + first * (RowMajorA ? p.lda : 1);
    p.b = static_cast<const ElementB *>(p.b) + group * call.stride_b;
    p.c = static_cast<const ElementC *>(p.c) + first * p.ldc;
    p.d = static_cast<ElementC *>(p.d) + first * p.ldd;
  }
  tables.sizes[group] = cutlass::gemm::GemmCoord(p.m, p.n, p.k);
  tables.a[group] = p.a, tables.lda[group] = p.lda;
  tables.b[group] = p.b, tables.ldb[group] = p.ldb;
  tables.c[group] = p.c, tables.ldc[group] = p.ldc;
  tables.d[group] = p.d, tables.ldd[group] = p.ldd;
}

// GemmGrouped transposes each group by itself, so the arguments stay as they are.
template <class Kernel, void (*Entry)(typename Kernel::Params), bool Transposed, bool RowMajorOutput>
struct Launcher : LauncherBase<Kernel, Entry> {
  using Base = LauncherBase<Kernel, Entry>;
  using A = typename Kernel::ElementA;
  using B = typename Kernel::ElementB;
  using C = typename Kernel::ElementC;

  static size_t workspace(const tiletune_kernel &, const tiletune_arguments &call) {
    return call.groups * GroupTables::kBytesPerGroup;
  }

  static int launch(const tiletune_kernel &kernel, tiletune_arguments call, cudaStream_t stream) {
    if (call.bias || (!RowMajorOutput && !call.products)) return cudaErrorNotSupported;
    GroupTables tables(call.workspace, call.groups);
    constexpr bool kRowMajorA = std::is_same_v<typename Kernel::LayoutA, cutlass::layout::RowMajor>;
    describe_groups<A, B, C, kRowMajorA><<<(call.groups + 127) / 128, 128, 0, stream>>>(call, tables);

    // With more blocks than fit at once, the hardware evens out what the round robin does not.
    int blocks = kernel.sms * kernel.resident_blocks * call.options[kGridWaves];
    typename Kernel::Params params(typename Kernel::Arguments(
        tables.sizes, call.groups, blocks, Base::scalars(call),
        (A **)tables.a, (B **)tables.b, (C **)tables.c, (C **)tables.d,
        tables.lda, tables.ldb, tables.ldc, tables.ldd));
    return Base::start(params, blocks, stream);
  }
};
