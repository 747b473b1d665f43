template <class Kernel, void (*Entry)(typename Kernel::Params), bool Transposed, bool RowMajorOutput>
struct Launcher : LauncherBase<Kernel, Entry> {
  using Base = LauncherBase<Kernel, Entry>;
  using Tile = typename Kernel::ThreadblockShape;

  static size_t workspace(const tiletune_kernel &, const tiletune_arguments &) { return 0; }

  static int launch(const tiletune_kernel &, tiletune_arguments call, cudaStream_t stream) {
    if (Transposed) call = transposed(call);
    const tiletune_product &p = call.product;
    typename Kernel::Arguments arguments(
        cutlass::gemm::GemmUniversalMode::kGemm, {p.m, p.n, p.k}, 1,
        Base::scalars(call), p.a, p.b, p.d, 0, 0, 0, p.lda, p.ldb, p.ldd);
    cutlass::gemm::GemmCoord tiles = Kernel::ThreadblockSwizzle::get_tiled_shape(
        arguments.problem_size, {Tile::kM, Tile::kN, Tile::kK}, 1);
    typename Kernel::Params params(arguments, tiles, p.k);
    dim3 grid = Base::swizzled_grid(params, call.options[kSwizzle]);
    return Base::start(params, grid, stream);
  }
};
