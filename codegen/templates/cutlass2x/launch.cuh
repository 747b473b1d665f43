// Positions in tiletune_arguments::options.
enum Option { kSwizzle, kSplitK, kGridWaves };

template <class Kernel>
__device__ typename Kernel::SharedStorage &shared_storage() {
  extern __shared__ __align__(16) char bytes[];
  return *reinterpret_cast<typename Kernel::SharedStorage *>(bytes);
}

// What the launchers of all three problems have in common.
template <class Kernel, void (*Entry)(typename Kernel::Params)>
struct LauncherBase {
  using Scalars = typename Kernel::EpilogueOutputOp::Params;
  using Scalar = typename Kernel::EpilogueOutputOp::ElementCompute;
  static constexpr int kSmemBytes = sizeof(typename Kernel::SharedStorage);

  static int open(tiletune_kernel &kernel) {
    int device = 0;
    if (int error = cudaGetDevice(&device)) return error;
    cudaDeviceGetAttribute(&kernel.sms, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(Entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kSmemBytes);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        &kernel.resident_blocks, Entry, Kernel::kThreadCount, kSmemBytes);
    if (int error = cudaGetLastError()) return error;
    return kernel.resident_blocks ? cudaSuccess : cudaErrorLaunchOutOfResources;
  }

  // An epilogue of our own takes more from the call than alpha and beta.
  static Scalars scalars(const tiletune_arguments &call) {
    if constexpr (std::is_constructible_v<Scalars, tiletune_arguments>) {
      return Scalars(call);
    } else {
      return Scalars(Scalar(call.alpha), Scalar(call.beta));
    }
  }

  static int start(typename Kernel::Params &params, dim3 grid, cudaStream_t stream) {
    void *arguments[] = {&params};
    cudaLaunchKernel(Entry, grid, Kernel::kThreadCount, arguments, kSmemBytes, stream);
    return cudaGetLastError();
  }

  // The grid of GemmIdentityThreadblockSwizzle<swizzle>, from parameters made for <8>.
  static dim3 swizzled_grid(typename Kernel::Params &params, int swizzle) {
    while ((1 << params.swizzle_log_tile) > swizzle) --params.swizzle_log_tile;
    int width = 1 << params.swizzle_log_tile;
    cutlass::gemm::GemmCoord tiles = params.grid_tiled_shape;
    return dim3(tiles.m() * width, (tiles.n() + width - 1) / width, tiles.k());
  }
};

// The same call for a kernel that computes the transposed product.
inline tiletune_arguments transposed(tiletune_arguments call) {
  std::swap(call.product.m, call.product.n);
  std::swap(call.product.a, call.product.b);
  std::swap(call.product.lda, call.product.ldb);
  std::swap(call.stride_a, call.stride_b);
  return call;
}
