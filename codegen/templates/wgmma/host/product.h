// ---- Opening and launching one product's kernel ------------------------------------------------

constexpr int kMostWidths = 16;

// Positions in tiletune_arguments::options.
enum Option { kRaster, kL2Hint, kPersistent, kDependentLaunch };
constexpr int kDynamicSchedule = 2;  // as kPersistent

// A product's operands, and what it does beyond its arguments.
struct Job {
  Operand a, b;
  TileCounter *counter = nullptr;  // for the dynamic scheduler
  bool dependent = false;
  bool weights_early = false;  // its groups are known before the kernel before it starts
  Gather gather = {};
  ExpertIds slot_experts = {};  // if it has data, each row is a group of its own
  float *scales_d = nullptr;
  const float *routing_weights = nullptr;
};

class ProductKernel {
 public:
  int open(CUmodule module, const std::string &name, tiletune_kernel &kernel) {
    CUdeviceptr address;
    CUdevice device;
    DRIVER(cuModuleGetFunction, &function_, module, name.c_str());
    DRIVER(cuModuleGetGlobal, &address, nullptr, module, (name + "_info").c_str());
    DRIVER(cuMemcpyDtoH, &info, address, sizeof info);
    DRIVER(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           info.smem_bytes);
    DRIVER(cuCtxGetDevice, &device);
    DRIVER(cuDeviceGetAttribute, &kernel.sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &kernel.resident_blocks, function_,
           info.threads, info.smem_bytes);
    resident_clusters_ = kernel.sms * kernel.resident_blocks;
    if (cluster_size() > 1) {
      Grid one(cluster_size(), info.threads, nullptr, false, cluster_size(), info.smem_bytes);
      DRIVER(cuOccupancyMaxActiveClusters, &resident_clusters_, function_, &one.config);
    }
    return resident_clusters_ ? 0 : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  }

  // The operands as the caller has them.
  Job describe(const tiletune_arguments &call) const {
    const tiletune_product &p = call.product;
    int planes = info.grouped ? call.groups : call.batch;
    Job job;
    job.a = {p.a, p.m, p.lda, call.stride_a, info.grouped ? 1 : planes};
    job.b = {p.b, p.n, p.ldb, call.stride_b, planes};
    job.b.packed = info.packed;
    (info.exchange ? job.b : job.a).k_major = info.mma_a_k_major;
    (info.exchange ? job.a : job.b).k_major = info.mma_b_k_major;
    if (info.block_scales) {
      const tiletune_strides &a = call.scale_a_strides, &b = call.scale_b_strides;
      job.a.scales = {call.scale_a, 0, int(a.outer), int(a.k)};
      job.b.scales = {call.scale_b, b.expert, int(b.outer), int(b.k)};
    } else {
      bool a_by_row = call.scale_step == 1 || call.scale_step == 2;
      bool b_by_row = call.scale_step == 1 || call.scale_step == 3;
      job.a.scales = {call.scale_a, 0, a_by_row};
      job.b.scales = {call.scale_b, b_by_row ? p.n : 1, b_by_row};
    }
    job.dependent = call.options[kDependentLaunch];
    return job;
  }

  bool needs_counter(const tiletune_arguments &call) const {
    return info.grouped && call.options[kPersistent] == kDynamicSchedule;
  }

  int launch(const tiletune_arguments &call, const Job &job, CUstream stream) const {
    const KernelInfo &t = info;
    const tiletune_product &p = call.product;
    const Operand &mma_a = t.exchange ? job.b : job.a, &mma_b = t.exchange ? job.a : job.b;
    int planes = job.slot_experts.data ? p.m : t.grouped ? call.groups : call.batch;

    Parameters<kMostWidths> params;
    params.extent_m = mma_a.extent, params.extent_n = mma_b.extent, params.k = p.k;
    params.batch = planes, params.weights_early = job.weights_early;
    params.raster = std::max(1, call.options[kRaster]), params.l2_hint = call.options[kL2Hint];
    params.alpha = call.alpha, params.beta = call.beta, params.bias = call.bias;
    params.c = p.c, params.ldc = p.ldc, params.stride_c = call.stride_c;
    params.d = p.d, params.ldd = p.ldd, params.stride_d = call.stride_d;
    params.offsets = call.offsets, params.slot_experts = job.slot_experts;
    params.scales_m = mma_a.scales, params.scales_n = mma_b.scales, params.gather = job.gather;
    params.group_scales = static_cast<const char *>(call.group_scales_b);
    params.zeros = static_cast<const char *>(call.zeros_b);
    params.scales_d = job.scales_d, params.routing_weights = job.routing_weights;
    if (t.gated) {
      CHECK(encode_gated(params.mma_a, t, mma_a, p.k));
    } else {
      CHECK(
          encode_shares(&params.mma_a, params.mma_a_edge, t, mma_a, p.k, t.tile_m, 1, t.cluster_n));
    }
    if (!t.gathers) {
      CHECK(encode_shares(params.mma_b, params.mma_b_edge, t, mma_b, p.k, t.tile_n, t.widths,
                          t.cluster_m));
    }
    if (t.staged_store) CHECK(encode_output(params.store, t, call, 64));
    if (t.staged_store && !t.exchange && t.tile_n % 64) {
      CHECK(encode_output(params.store_tail, t, call, t.tile_n % 64));
    }

    params.counter = nullptr;
    if (t.combines) {  // a block for each tile of each slot, and a token's slots are a cluster
      Grid grid(p.m * ceil_div(p.n, t.tile_m), t.threads, stream, job.dependent, job.gather.top_k,
                t.smem_bytes);
      return grid.launch(function_, params);
    }

    // Experts' tiles are known only on the device; each expert adds a partial one at most.
    int64_t down = ceil_div(mma_a.extent, t.tile_m * t.cluster_m);
    int64_t across = ceil_div(mma_b.extent, t.tile_n * t.cluster_n);
    if (t.grouped) (t.exchange ? across : down) += std::min(planes, p.m) - 1;
    int64_t clusters = down * across * (t.grouped ? 1 : planes);
    if (t.split_k == 1 && call.options[kPersistent] && clusters > resident_clusters_) {
      clusters = resident_clusters_;
      params.counter = job.counter;
    }
    Grid grid(clusters * cluster_size(), t.threads, stream, job.dependent, cluster_size(),
              t.smem_bytes);
    return grid.launch(function_, params);
  }

  KernelInfo info;

 private:
  int cluster_size() const { return info.cluster_m * info.cluster_n * info.split_k; }

  int resident_clusters_;
  CUfunction function_;
};
