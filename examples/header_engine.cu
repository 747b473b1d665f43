// A Linear layer through the header of a cutlass2x run in bf16, checked on the host:
//
//   tune run --problem gemm --shape MxNxK --family cutlass2x --out DIR
//   tune export DIR --format header --out tiletune_kernels.cuh
//   nvcc -std=c++17 --expt-relaxed-constexpr -I. -I$CUTLASS_PATH/include -arch=native header_engine.cu
//   ./a.out M N K

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tiletune_kernels.cuh"

using Element = cutlass::bfloat16_t;

template <class Value>
Value *allocate(size_t count) {
  Value *data = nullptr;
  if (count && cudaMallocManaged(&data, count * sizeof(Value))) exit(2);
  return data;
}

// y[m,n] = x[m,k] weight[n,k]^T
bool linear(int m, int n, int k, const Element *x, const Element *weight, Element *y) {
  cutlass::Status status = cutlass::Status::kErrorNotSupported;
  tiletune::gemm_bf16_rc(m, n, k, [&, ldd = n](auto choice) {
    using Choice = decltype(choice);
    if (Choice::kTransposed) std::swap(m, n), std::swap(x, weight);
    typename Choice::Device::Arguments arguments(
        cutlass::gemm::GemmUniversalMode::kGemm, {m, n, k}, Choice::kSplitK, {1.0f, 0.0f}, x,
        weight, y, y, 0, 0, 0, 0, k, k, ldd, ldd);
    typename Choice::Device gemm;
    status = gemm(arguments, allocate<char>(gemm.get_workspace_size(arguments)));
  });
  return status == cutlass::Status::kSuccess;
}

int main(int argc, char **argv) {
  if (argc != 4) return puts("usage: a.out M N K"), 2;
  size_t m = atoi(argv[1]), n = atoi(argv[2]), k = atoi(argv[3]);
  Element *x = allocate<Element>(m * k), *weight = allocate<Element>(n * k);
  Element *y = allocate<Element>(m * n);
  for (size_t i = 0; i < m * k; ++i) x[i] = Element(rand() % 3 - 1);
  for (size_t i = 0; i < n * k; ++i) weight[i] = Element(rand() % 3 - 1);
  if (!linear(m, n, k, x, weight, y) || cudaDeviceSynchronize()) return puts("not computed"), 1;

  for (size_t at = 0; at < m * n; ++at) {
    float sum = 0;
    for (size_t i = 0; i < k; ++i) sum += float(x[at / n * k + i]) * float(weight[at % n * k + i]);
    if (fabsf(float(y[at]) - sum) > fabsf(sum) / 64) return puts("wrong"), 1;
  }
  puts("right");
}
