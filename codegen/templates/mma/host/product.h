// ---- Opening and launching one product's kernel ------------------------------------------------

enum Option { kRaster, kPersistent, kSort };  // positions in tiletune_arguments::options

class ProductKernel {
 public:
  int open(CUmodule module, const std::string &name, const KernelInfo &info,
           tiletune_kernel &kernel) {
    info_ = info;
    DRIVER(cuModuleGetFunction, &function_, module, name.c_str());
    if (info.split_k > 1) DRIVER(cuModuleGetFunction, &reduce_, module, (name + "_reduce").c_str());
    DRIVER(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           info.smem_bytes);
    DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &kernel.resident_blocks, function_,
           info.threads, info.smem_bytes);
    resident_blocks_ = kernel.sms * kernel.resident_blocks;
    return resident_blocks_ ? 0 : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  }

  size_t workspace(const tiletune_arguments &call) const {
    if (info_.split_k == 1) return 0;
    return tiles(call, call.batch) * info_.split_k * info_.tile_m * info_.tile_n * sizeof(float);
  }

  // `params` comes with what a layer adds to a product: how it gathers, and its unsorted slots.
  int launch(const tiletune_arguments &call, Parameters params, CUstream stream) const {
    const KernelInfo &t = info_;
    const tiletune_product &p = call.product;
    int weight_bytes = t.group ? 4 : 2;  // 4-bit weights are counted in words
    if (!addressable(p.m, 2 * p.lda) || !addressable(p.n, weight_bytes * p.ldb)) {
      return CUDA_ERROR_NOT_SUPPORTED;
    }
    Rows a = {static_cast<const char *>(p.a), t.grouped ? 0 : 2 * call.stride_a,
              unsigned(2 * p.lda / 16)};
    Rows b = {static_cast<const char *>(p.b), weight_bytes * call.stride_b,
              unsigned(weight_bytes * p.ldb / 16)};
    params.mma_a = t.exchange ? b : a, params.mma_b = t.exchange ? a : b;
    params.extent_m = t.exchange ? p.n : p.m, params.extent_n = t.exchange ? p.m : p.n;
    params.k = p.k, params.raster = std::max(1, call.options[kRaster]);
    params.batch = params.slot_experts.data ? p.m : t.grouped ? call.groups : call.batch;
    params.alpha = call.alpha, params.beta = call.beta, params.bias = call.bias;
    params.group_scales = static_cast<const char *>(call.group_scales_b);
    params.zeros = static_cast<const char *>(call.zeros_b);
    params.c = p.c, params.ldc = p.ldc, params.stride_c = call.stride_c;
    params.d = p.d, params.ldd = p.ldd, params.stride_d = call.stride_d;
    params.offsets = call.offsets, params.partials = static_cast<float *>(call.workspace);

    int64_t blocks = tiles(call, params.batch) * t.split_k;
    if (blocks > INT32_MAX) return CUDA_ERROR_NOT_SUPPORTED;
    if (t.split_k == 1 && call.options[kPersistent]) blocks = std::min(blocks, resident_blocks_);
    CHECK(Grid(blocks, t.threads, stream, false, 1, t.smem_bytes).launch(function_, params));
    if (t.split_k == 1) return 0;
    return Grid(blocks, t.reduce_threads, stream, false).launch(reduce_, params);
  }

 private:
  // A thread keeps where its rows start as 32-bit counts of chunks, which reach 64 GiB.
  static bool addressable(int64_t rows, int64_t row_bytes) {
    return row_bytes / 16 < UINT32_MAX / rows;
  }

  // Experts' tiles are known only on the device; each expert adds a partial one at most.
  int64_t tiles(const tiletune_arguments &call, int planes) const {
    const tiletune_product &p = call.product;
    int64_t down = ceil_div(p.m, info_.exchange ? info_.tile_n : info_.tile_m);
    int64_t across = ceil_div(p.n, info_.exchange ? info_.tile_m : info_.tile_n);
    return across * (info_.grouped ? down + std::min(planes, p.m) - 1 : down * planes);
  }

  KernelInfo info_;
  CUfunction function_, reduce_;
  int64_t resident_blocks_;
};
