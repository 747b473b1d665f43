template <int Parts>
static __global__ void repair(TriangleRepair job) {
  repair_triangle<Parts>(job);
}

template <class Kernel, void (*Entry)(typename Kernel::Params), bool Transposed,
          bool RowMajorOutput, bool RowMajorTriangle, bool RowMajorDense, bool Right, bool Lower,
          bool Unit, bool Conjugate>
struct Launcher : LauncherBase<Kernel, Entry> {
  using Base = LauncherBase<Kernel, Entry>;
  using Tile = typename Kernel::ThreadblockShape;

  static size_t workspace(const tiletune_kernel &, const tiletune_arguments &) { return 0; }

  static int launch(const tiletune_kernel &, const tiletune_arguments &call, cudaStream_t stream) {
    using Input = typename Kernel::Mma::IteratorA::Element;
    using Output = typename Kernel::EpilogueOutputOp::ElementOutput;
    if (int error = multiply(call, stream)) return error;
    if constexpr (std::is_same_v<Input, Output> &&
                  std::is_same_v<typename cutlass::RealType<Output>::Type, float>) {
      auto job = TriangleRepair::of(call.product, Right,
                                    {RowMajorTriangle, RowMajorDense, RowMajorOutput});
      job.band = Right != Transposed ? Tile::kN : Tile::kM, job.alpha = call.alpha;
      job.low_k = Lower != Right, job.unit = Unit, job.conjugate = Conjugate;
      repair<sizeof(Output) / 4><<<job.blocks(), job.kThreads, 0, stream>>>(job);
    }
    return cudaGetLastError();
  }

  static int multiply(tiletune_arguments call, cudaStream_t stream) {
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
