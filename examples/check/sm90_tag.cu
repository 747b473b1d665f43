// This compiles with the tag Sm80, and not with Sm90.
#include <cutlass/gemm/device/gemm.h>

using Half = cutlass::half_t;
using Layout = cutlass::layout::ColumnMajor;

using Gemm = cutlass::gemm::device::Gemm<
    Half, Layout, Half, Layout, Half, Layout, float,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm90,
    cutlass::gemm::GemmShape<64, 128, 32>,
    cutlass::gemm::GemmShape<32, 64, 32>,
    cutlass::gemm::GemmShape<16, 8, 16>,
    cutlass::epilogue::thread::LinearCombination<
        Half, 128 / cutlass::sizeof_bits<Half>::value, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>,
    /*Stages=*/2>;

static_assert(sizeof(Gemm) > 0);
