// The driver functions that a launcher calls. An image is the path of an emulated kernel's library.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

struct CUfunc_st {
  void *kernel;
  const char *(*emulate)(void *, const void *, unsigned, unsigned, unsigned, unsigned, unsigned);
  unsigned most_smem_bytes = 48 << 10;
};

CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, CUDA_SUCCESS; }

// So few blocks fit that a persistent one has several tiles even in a small problem.
CUresult cuDeviceGetAttribute(int *sms, CUdevice_attribute, CUdevice) { return *sms = 3, CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction, int, size_t) {
  return *blocks = 1, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction, const CUlaunchConfig *) {
  return *clusters = 2, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = CUmodule(dlopen(static_cast<const char *>(image), RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  auto emulate = reinterpret_cast<decltype(CUfunc_st::emulate)>(dlsym(module, "emulate"));
  *function = new CUfunc_st{dlsym(module, name), emulate};
  return (*function)->kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *, CUmodule module, const char *name) {
  *address = CUdeviceptr(dlsym(module, name));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  return memcpy(to, reinterpret_cast<void *>(from), bytes), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int smem_bytes) {
  return function->most_smem_bytes = smem_bytes, CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *into, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                const cuuint64_t *extents, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  EmulatedMap map = {static_cast<const char *>(data), {1ull << type}};
  map.swizzle_bytes = 16 << swizzle;
  bool legal = uintptr_t(data) % 16 == 0 && box[0] * map.strides[0] == map.swizzle_bytes;
  for (unsigned axis = 0; axis < rank; ++axis) {
    map.extents[axis] = extents[axis], map.box[axis] = box[axis];
    if (axis) map.strides[axis] = strides[axis - 1];
    legal &= extents[axis] && box[axis] && box[axis] <= 256 && (!axis || map.strides[axis] % 16 == 0);
  }
  memcpy(into, &map, sizeof map);
  return legal ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Kernels run one after another, also under dependent launch.
CUresult cuLaunchKernelEx(const CUlaunchConfig *grid, CUfunction function, void **arguments, void **) {
  bool clustered = grid->numAttrs && grid->attrs[0].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  if (!grid->gridDimX || grid->sharedMemBytes > function->most_smem_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  unsigned cluster = clustered ? grid->attrs[0].value.clusterDim.x : 1;
  const char *fault = function->emulate(function->kernel, arguments[0], grid->gridDimX, 1,
                                        grid->blockDimX, grid->sharedMemBytes, cluster);
  if (fault) fprintf(stderr, "%s\n", fault);
  return fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}
