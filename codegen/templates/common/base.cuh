// ---- Basics ------------------------------------------------------------------------------------

#define DEVICE __device__ __forceinline__
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// For a dependent launch: waits until the kernel before this one has ended, and then lets the next
// one start. In this order, a kernel that has started knows that the last but one has ended.
// Older GPUs have no dependent launch, and so nothing to wait for.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
