// CUDA C++'s keywords and built-in functions, as far as our kernels use them.

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __cvta_generic_to_shared(pointer) ((const char *)(pointer) - smem)
#define __cvta_shared_to_generic(address) static_cast<void *>(smem + (address))
#define __logf logf
#define __cosf cosf
#define __expf expf

using std::isfinite, std::isinf, std::isnan;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) { return b > a ? b : a; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFF, b & 0xFFFF);
}
inline void __nanosleep(unsigned) {}
inline void __syncwarp() { emulator::exchange(0); }
inline void __syncthreads() { emulator::pause(emulator::kAtBarrier); }

template <class T>
T atomicAdd(T *at, std::type_identity_t<T> more) { return std::exchange(*at, *at + more); }
template <class T>
T atomicCAS(T *at, T expected, T other) { return std::exchange(*at, *at == expected ? other : *at); }
template <class T>
T atomicMax(T *at, T other) { return std::exchange(*at, max(*at, other)); }

template <class T>
T __shfl_sync(unsigned, T value, unsigned from) { return emulator::exchange(value)[from % 32]; }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
  return __shfl_sync(mask, value, emulator::lane() ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by) {
  return __shfl_sync(mask, value, emulator::lane() - (emulator::lane() >= by ? by : 0));
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by) {
  return __shfl_sync(mask, value, emulator::lane() + (emulator::lane() + by < 32 ? by : 0));
}

template <class T>
T __reduce_add_sync(unsigned, T value) {
  const T *all = emulator::exchange(value);
  return std::accumulate(all, all + 32, T(0));
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return __reduce_add_sync(mask, unsigned(vote) << emulator::lane());
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
