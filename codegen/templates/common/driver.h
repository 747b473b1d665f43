// ---- The driver --------------------------------------------------------------------------------

// It is looked up when it is first needed, so that this builds where there is none.
void *driver_symbol(const char *name) {
  static void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver ? dlsym(driver, name) : nullptr;
}

#define QUOTED(name) #name
#define CHECK(call) do { if (int error = (call)) return error; } while (false)
// cuda.h renames some functions to their current versions, which QUOTED sees.
#define DRIVER(function, ...)                                                             \
  do {                                                                                    \
    static auto entry = reinterpret_cast<decltype(&function)>(driver_symbol(QUOTED(function))); \
    CHECK(entry ? entry(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND);                             \
  } while (false)

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The shape of a launch. A `dependent` kernel may start while the one before it still runs.
class Grid {
 public:
  Grid(int64_t blocks, int threads, CUstream stream, bool dependent, int cluster = 1,
       int smem_bytes = 0)
      : config{unsigned(blocks), 1,           1, unsigned(threads), 1, 1, unsigned(smem_bytes),
               stream,           attributes_, 0} {
    if (cluster > 1) {
      CUlaunchAttribute &attribute = attributes_[config.numAttrs++];
      attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attribute.value.clusterDim = {unsigned(cluster), 1, 1};
    }
    if (dependent) {
      CUlaunchAttribute &attribute = attributes_[config.numAttrs++];
      attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attribute.value.programmaticStreamSerializationAllowed = 1;
    }
  }

  template <class Parameters>
  int launch(CUfunction function, Parameters &parameters) const {
    void *arguments[] = {&parameters};
    DRIVER(cuLaunchKernelEx, &config, function, arguments, nullptr);
    return 0;
  }

  CUlaunchConfig config;

 private:
  CUlaunchAttribute attributes_[2];
};

// Hands out the parts of a workspace. With a null one it only adds up their sizes.
struct Carver {
  void *workspace;
  size_t bytes = 0;

  template <class T>
  T *take(int64_t count) {
    size_t at = ceil_div(bytes, 256) * 256;
    if (count) bytes = at + count * sizeof(T);
    return count ? reinterpret_cast<T *>(uintptr_t(workspace) + at) : nullptr;
  }
};

// The grid of quantize.cuh's kernels.
int launch_quantize(CUfunction function, QuantizeParameters job, bool in_blocks, CUstream stream,
                    bool dependent) {
  int64_t blocks = job.rows;
  if (in_blocks)
    blocks =
        ceil_div(job.rows * ceil_div(job.width, 128), kQuantizeThreads / 16 * kQuantizeVectors);
  return Grid(blocks, kQuantizeThreads, stream, dependent).launch(function, job);
}
