// A SIMT kernel that was given a tensor-core instruction. It does not compile.
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

using Element = double;
using Layout = cutlass::layout::ColumnMajor;
using Epilogue = cutlass::epilogue::thread::LinearCombination<Element, 1, Element, Element>;
constexpr int kStages = 4;

using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
    Element, Layout, cutlass::ComplexTransform::kNone, 1,
    Element, Layout, cutlass::ComplexTransform::kNone, 1,
    Element, Layout, Element,
    cutlass::arch::OpClassSimt, cutlass::arch::Sm80,
    cutlass::gemm::GemmShape<32, 32, 16>,
    cutlass::gemm::GemmShape<16, 16, 16>,
    cutlass::gemm::GemmShape<8, 8, 4>,
    Epilogue, cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle,
    kStages>::GemmKernel;
