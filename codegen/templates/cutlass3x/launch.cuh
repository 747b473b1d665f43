// Positions in tiletune_arguments::options.
enum Option { kRasterOrder, kSwizzle, kSplitK };

// A CuTe stride over (rows, columns, batches). Its type says which of the first two is contiguous.
template <class Stride>
Stride stride(int64_t leading, int64_t batch = 0) {
  Stride made{};
  cute::get<cute::is_static_v<cute::tuple_element_t<0, Stride>> ? 1 : 0>(made) = leading;
  if constexpr (!cute::is_static_v<cute::tuple_element_t<2, Stride>>) cute::get<2>(made) = batch;
  return made;
}

// What the launchers of both problems have in common.
template <class Kernel, class Choices>
struct LauncherBase {
  using Arguments = typename Kernel::Arguments;
  // The cp.async kernel has no use for its cluster, and does not round its grid up to one.
  using Cluster = std::conditional_t<
      Choices::kTma, typename Kernel::ClusterShape, cute::Shape<cute::_1, cute::_1, cute::_1>>;
  using A = typename Kernel::ElementA;
  using B = typename Kernel::ElementB;
  using D = typename Kernel::ElementD;
  static constexpr int kSmemBytes = Kernel::SharedStorageSize;
  static constexpr int kClusterBlocks = cute::size(Cluster{});

  // state[0] is the number of clusters that run at once, or 0 if blocks run alone.
  static int open(tiletune_kernel &kernel) {
    int device = 0, clusters = 0;
    if (int error = cudaGetDevice(&device)) return error;
    const void *entry = Choices::entry();
    if (!entry) return cudaErrorNoKernelImageForDevice;
    cudaDeviceGetAttribute(&kernel.sms, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kSmemBytes);
    if (kClusterBlocks > 8) {
      cudaFuncSetAttribute(entry, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    }
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        &kernel.resident_blocks, entry, Kernel::MaxThreadsPerBlock, kSmemBytes);
    if (kClusterBlocks > 1) {
      cudaLaunchAttribute cluster = cluster_attribute();
      cudaLaunchConfig_t launch = configure(cluster_shape(), &cluster, nullptr);
      cudaOccupancyMaxActiveClusters(&clusters, entry, &launch);
    }
    if (int error = cudaGetLastError()) return error;
    // Persistent schedulers expect one block on a multiprocessor, however many would fit.
    kernel.state[0] = std::min(clusters, kernel.sms / kClusterBlocks);
    bool fits = kClusterBlocks > 1 ? clusters : kernel.resident_blocks;
    return fits ? cudaSuccess : cudaErrorLaunchOutOfResources;
  }

  // The arguments that do not depend on the operands.
  static Arguments common(const tiletune_kernel &kernel, const tiletune_arguments &call) {
    Arguments arguments{};
    arguments.hw_info.sm_count = kernel.sms;
    arguments.hw_info.max_active_clusters = kernel.state[0];
    using Order = decltype(arguments.scheduler.raster_order);
    const Order orders[] = {Order::Heuristic, Order::AlongM, Order::AlongN};
    arguments.scheduler.raster_order = orders[unsigned(call.options[kRasterOrder]) % 3];
    arguments.scheduler.max_swizzle_size = std::max(1, call.options[kSwizzle]);
    if constexpr (Choices::kStreamK) arguments.scheduler.splits = std::max(1, call.options[kSplitK]);
    if constexpr (Choices::kPromotionInterval > 0) {
      arguments.mainloop.mma_promotion_interval = Choices::kPromotionInterval;
    }
    return arguments;
  }

  // CUTLASS would only print a complaint about a tensor map, and then launch without it.
  static int refusal(const tiletune_arguments &call) {
    if ((call.bias && !Choices::kBias) || (call.beta != 0 && !Choices::kSource) ||
        bool(call.scale_a) != Choices::kScales || bool(call.scale_b) != Choices::kScales) {
      return cudaErrorNotSupported;
    }
    if (call.products) return cudaSuccess;  // they are on the device
    auto aligned = [&](const void *start, size_t size, int align, int64_t leading, int64_t step) {
      return uintptr_t(start) % (align * size) == 0 && leading % align == 0 && step % align == 0;
    };
    const tiletune_product &p = call.product;
    bool batched = call.batch > 1;
    bool all = aligned(p.a, sizeof(A), Choices::kAlignA, p.lda, batched * call.stride_a) &&
               aligned(p.b, sizeof(B), Choices::kAlignB, p.ldb,
                       (batched || call.offsets) * call.stride_b) &&
               aligned(p.d, sizeof(D), Choices::kAlignC, p.ldd, batched * call.stride_d) &&
               (call.beta == 0 ||
                aligned(p.c, sizeof(D), Choices::kAlignC, p.ldc, batched * call.stride_c));
    return all ? cudaSuccess : cudaErrorInvalidValue;
  }

  static int start(const Arguments &arguments, void *workspace, cudaStream_t stream) {
    if (Kernel::initialize_workspace(arguments, workspace, stream) != cutlass::Status::kSuccess) {
      return cudaErrorInvalidValue;
    }
    typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, workspace);
    cudaLaunchAttribute cluster = cluster_attribute();
    cudaLaunchConfig_t launch = configure(Kernel::get_grid_shape(params), &cluster, stream);
    void *pointers[] = {&params};
    cudaLaunchKernelExC(&launch, Choices::entry(), pointers);
    return cudaGetLastError();
  }

 private:
  static dim3 cluster_shape() { return dim3(cute::size<0>(Cluster{}), cute::size<1>(Cluster{})); }

  static cudaLaunchAttribute cluster_attribute() {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {cluster_shape().x, cluster_shape().y, 1};
    return attribute;
  }

  static cudaLaunchConfig_t configure(dim3 grid, cudaLaunchAttribute *cluster, cudaStream_t stream) {
    return {grid, Kernel::get_block_shape(), kSmemBytes, stream, cluster, kClusterBlocks > 1};
  }
};
