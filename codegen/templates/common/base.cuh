// ---- Basics ------------------------------------------------------------------------------------

#define DEVICE __device__ __forceinline__
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
