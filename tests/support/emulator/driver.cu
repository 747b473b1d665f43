// The driver functions that a launcher calls. An image is the path of an emulated kernel's library.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

struct CUfunc_st {
  void *kernel;
  const char *(*emulate)(void *, const void *, unsigned, unsigned, unsigned, unsigned);
  unsigned most_smem_bytes = 48 << 10;
};

CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, CUDA_SUCCESS; }

// So few blocks fit that a persistent one has several tiles even in a small problem.
CUresult cuDeviceGetAttribute(int *sms, CUdevice_attribute, CUdevice) { return *sms = 3, CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction, int, size_t) {
  return *blocks = 1, CUDA_SUCCESS;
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

// It refuses launch attributes, since sm80 has neither clusters nor dependent launch.
CUresult cuLaunchKernelEx(const CUlaunchConfig *grid, CUfunction function, void **arguments, void **) {
  if (!grid->gridDimX || grid->numAttrs || grid->sharedMemBytes > function->most_smem_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const char *fault = function->emulate(function->kernel, arguments[0], grid->gridDimX, 1,
                                        grid->blockDimX, grid->sharedMemBytes);
  if (fault) fprintf(stderr, "%s\n", fault);
  return fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}
