// CUTLASS's epilogue has one source. With both C and a bias, their sum goes to D first.
template <class Element, class Scalar>
__global__ void combine_sources(tiletune_arguments call) {
  const tiletune_product &p = call.product;
  int64_t count = int64_t(call.batch) * p.m * p.n, step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) {
    int64_t column = i % p.n, row = i / p.n % p.m, batch = i / p.n / p.m;
    Scalar c(static_cast<const Element *>(p.c)[batch * call.stride_c + row * p.ldc + column]);
    Scalar bias(static_cast<const Element *>(call.bias)[column]);
    static_cast<Element *>(p.d)[batch * call.stride_d + row * p.ldd + column] =
        Element(Scalar(call.beta) * c + bias);
  }
}

template <class Kernel, void (*Entry)(typename Kernel::Params), bool Transposed, bool RowMajorOutput>
struct Launcher : LauncherBase<Kernel, Entry> {
  using Base = LauncherBase<Kernel, Entry>;
  using Scalar = typename Base::Scalar;
  static constexpr bool kStreamK = std::is_same_v<
      typename Kernel::ThreadblockSwizzle, cutlass::gemm::threadblock::ThreadblockSwizzleStreamK>;

  static typename Kernel::Params plan(const tiletune_kernel &kernel, tiletune_arguments call) {
    if (Transposed) call = transposed(call);
    const tiletune_product &p = call.product;
    bool batched = call.batch > 1;
    typename Kernel::Arguments arguments(
        batched ? cutlass::gemm::GemmUniversalMode::kBatched
                : cutlass::gemm::GemmUniversalMode::kGemm,
        {p.m, p.n, p.k}, batched ? call.batch : call.options[kSplitK],
        Base::scalars(call), p.a, p.b, p.c, p.d,
        call.stride_a, call.stride_b, call.stride_c, call.stride_d, p.lda, p.ldb, p.ldc, p.ldd);
    return {arguments, kernel.sms, kernel.resident_blocks};
  }

  static size_t workspace(const tiletune_kernel &kernel, const tiletune_arguments &call) {
    return plan(kernel, call).get_workspace_size();
  }

  static int launch(const tiletune_kernel &kernel, tiletune_arguments call, cudaStream_t stream) {
    tiletune_product &p = call.product;
    if (call.bias) {
      if (!RowMajorOutput) return cudaErrorNotSupported;
      if (call.beta != 0) {
        combine_sources<typename Kernel::ElementC, Scalar><<<8 * kernel.sms, 256, 0, stream>>>(call);
        p.c = p.d, p.ldc = p.ldd, call.stride_c = call.stride_d;
      } else {  // a matrix whose rows are all the same
        p.c = call.bias, p.ldc = 0, call.stride_c = 0;
      }
      call.beta = 1;
    }
    typename Kernel::Params params = plan(kernel, call);
    void *workspace = params.get_workspace_size() ? call.workspace : nullptr;
    if (params.init_workspace(workspace, stream) != cutlass::Status::kSuccess) {
      return cudaErrorInvalidValue;
    }
    if constexpr (kStreamK) {
      return Base::start(params, params.get_grid_dims(), stream);
    } else {
      dim3 grid = Base::swizzled_grid(params, call.options[kSwizzle]);
      return Base::start(params, grid, stream);
    }
  }
};
