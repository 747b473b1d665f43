// Counts the clocks that a multiprocessor needs for a known number of tensor core instructions.
// Each kernel is named after the type that it multiplies. The operands are zeros, and are already
// in registers or shared memory, so only the tensor cores limit the rate.

using u32 = unsigned;
using u64 = unsigned long long;

struct Arguments {
  u64 *results;  // for each block, the FLOPs that it did and the clocks that they took
  u32 zero;      // a value that the compiler does not know
};

constexpr int kThreads = 512;
constexpr int kRounds = 64;
constexpr int kChains = 4;  // independent accumulators for each warp, which hide the latency

// `Mma::run` does `Mma::kFlops` for each warp, and returns a value that depends on all of them.
template <class Mma>
__device__ void count_clocks(Arguments arguments) {
  __shared__ __align__(1024) u32 tile[64 * 128 / 4];  // 64 rows of 128 bytes: wgmma's B
  for (int i = threadIdx.x; i < sizeof(tile) / 4; i += kThreads) tile[i] = arguments.zero;
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
  long long start = clock64();
  u32 nonzero = __syncthreads_or(Mma::run(arguments.zero, tile));
  long long end = clock64();
  if (threadIdx.x == 0) {
    arguments.results[2 * blockIdx.x] = nonzero ? 0 : Mma::kFlops * (kThreads / 32);
    arguments.results[2 * blockIdx.x + 1] = end - start;
  }
}

#define KERNEL(type, Mma)                                                             \
  extern "C" __global__ void __launch_bounds__(kThreads) type(Arguments arguments) { \
    count_clocks<Mma>(arguments);                                                     \
  }

// mma.sync, with a 16 x 8 or 8 x 8 tile. %0 to %3 are the accumulators, and %4 is every operand.
#define WARP_MMA(type, Sum, constraint, m, k, instruction)                                      \
  struct Mma_##type {                                                                           \
    static constexpr u64 kFlops = 2ull * m * 8 * k * kChains * 4 * kRounds;                     \
    static __device__ bool run(u32 zero, u32 *) {                                               \
      Sum d[kChains][4], operand = zero;                                                        \
      for (int i = 0; i < kChains * 4; ++i) d[i / 4][i % 4] = zero * (i + 1);                   \
      _Pragma("unroll 4") for (int round = 0; round < 4 * kRounds; ++round) {                   \
        _Pragma("unroll") for (auto &sums : d) {                                                \
          asm volatile("mma.sync.aligned." instruction ";"                                      \
                       : "+" constraint(sums[0]), "+" constraint(sums[1]),                      \
                         "+" constraint(sums[2]), "+" constraint(sums[3])                       \
                       : constraint(operand));                                                  \
        }                                                                                       \
      }                                                                                         \
      bool nonzero = false;                                                                     \
      for (int i = 0; i < kChains * 4; ++i) nonzero |= d[i / 4][i % 4] != 0;                    \
      return nonzero;                                                                           \
    }                                                                                           \
  };                                                                                            \
  KERNEL(type, Mma_##type)

#define M16_OPERANDS " {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3}"

// wgmma, with a 64 x 64 tile and A in registers. B has the 128-byte swizzle.
#define EIGHT(i)                                                                                \
  "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]),   \
      "+r"(d[i + 6]), "+r"(d[i + 7])
#define SUMS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
#define WARPGROUP_MMA(type, k, types, options)                                                  \
  struct Mma_##type {                                                                           \
    static constexpr u64 kFlops = 2ull * 16 * 64 * k * 8 * kRounds;                             \
    static __device__ bool run(u32 zero, u32 *tile) {                                           \
      u64 b = (__cvta_generic_to_shared(tile) & 0x3FFFF) >> 4 | 1ull << 16 | 64ull << 32 |      \
              1ull << 62;                                                                       \
      u32 d[32], a[4];                                                                          \
      for (int i = 0; i < 32; ++i) d[i] = tile[i];                                              \
      for (int i = 0; i < 4; ++i) a[i] = tile[32 + i];                                          \
      _Pragma("unroll 1") for (int round = 0; round < kRounds; ++round) {                       \
        asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory");                             \
        _Pragma("unroll") for (int i = 0; i < 8; ++i) {                                         \
          asm volatile("wgmma.mma_async.sync.aligned.m64n64k" #k "." types                      \
                       " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,"   \
                       "%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"                  \
                       " {%32,%33,%34,%35}, %36, 1" options ";"                                 \
                       : SUMS                                                                   \
                       : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                   \
        }                                                                                       \
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");                          \
        asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");                      \
      }                                                                                         \
      u32 bits = 0;                                                                             \
      for (u32 sum : d) bits |= sum;                                                            \
      return bits;                                                                              \
    }                                                                                           \
  };                                                                                            \
  KERNEL(type, Mma_##type)

// These must agree with `measured_types` in rate_probe.py.
#if __CUDA_ARCH__ == 750
WARP_MMA(f16, u32, "r", 16, 8,
         "m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3}")
WARP_MMA(s8, u32, "r", 8, 16, "m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%4}, {%4}, {%0,%1}")
#elif __CUDA_ARCH__ == 900
WARPGROUP_MMA(f16, 16, "f32.f16.f16", ", 1, 1, 0")
WARPGROUP_MMA(tf32, 8, "f32.tf32.tf32", ", 1, 1")
WARPGROUP_MMA(e4m3, 32, "f32.e4m3.e4m3", ", 1, 1")
WARPGROUP_MMA(s8, 32, "s32.s8.s8", "")
WARP_MMA(f64, double, "d", 16, 8, "m16n8k8.row.col.f64.f64.f64.f64" M16_OPERANDS)
#else
WARP_MMA(f16, u32, "r", 16, 16, "m16n8k16.row.col.f32.f16.f16.f32" M16_OPERANDS)
WARP_MMA(tf32, u32, "r", 16, 8, "m16n8k8.row.col.f32.tf32.tf32.f32" M16_OPERANDS)
WARP_MMA(s8, u32, "r", 16, 32, "m16n8k32.row.col.s32.s8.s8.s32" M16_OPERANDS)
WARP_MMA(f64, double, "d", 8, 4, "m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%4}, {%4}, {%0,%1}")
#if __CUDA_ARCH__ >= 890
WARP_MMA(e4m3, u32, "r", 16, 32, "m16n8k32.row.col.f32.e4m3.e4m3.f32" M16_OPERANDS)
#endif
#endif
