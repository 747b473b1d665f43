// To nvcc this is an ordinary CUDA file, whose templates it instantiates three times. tiletune
// saves one: it builds a cubin alone, and then gives the file to the host's C++ compiler.
#ifdef __CUDACC__
#define TILETUNE_ENTRY(kernel) reinterpret_cast<const void *>(kernel)
#else
#define TILETUNE_ENTRY(kernel) find_entry(#kernel)
#include <cuda_runtime.h>

asm(".pushsection .rodata\n.balign 64\ntiletune_cubin: .incbin \"kernels.cubin\"\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const char tiletune_cubin[];

static const void *find_entry(const char *name) {
  static cudaLibrary_t library = [] {
    cudaLibrary_t loaded = nullptr;
    cudaLibraryLoadData(&loaded, tiletune_cubin, nullptr, nullptr, 0, nullptr, nullptr, 0);
    return loaded;
  }();
  cudaKernel_t kernel = nullptr;
  if (library) cudaLibraryGetKernel(&kernel, library, name);
  return kernel;
}

// What CUTLASS's device code must find, to be parsed and then dropped.
#include <device_launch_parameters.h>
void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
namespace cutlass::arch { int SmId(); }
#undef __NVCC__
#pragma push_macro("__CUDACC_VER_MAJOR__")
#undef __CUDACC_VER_MAJOR__
#include <cutlass/arch/wmma.h>  // left empty
#pragma pop_macro("__CUDACC_VER_MAJOR__")
#endif
