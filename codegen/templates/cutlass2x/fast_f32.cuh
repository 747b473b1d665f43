#ifndef TILETUNE_FAST_F32
#define TILETUNE_FAST_F32
#include <cutlass/numeric_conversion.h>

namespace tiletune {

{% include "common/split_tf32.cuh" %}

}  // namespace tiletune

// Replaces CUTLASS's split for 3xTF32, which turns an infinity into NaN. It must come before the
// first use of OpMultiplyAddFastF32 or OpMultiplyAddComplexFastF32 in a file.
template <>
struct cutlass::NumericConverterFastF32<cutlass::FloatRoundStyle::round_toward_zero,
                                        cutlass::FloatRoundStyle::round_half_ulp_truncate> {
  CUTLASS_HOST_DEVICE Array<tfloat32_t, 2> operator()(const float &x) const {
    auto [big, small] = tiletune::split_tf32(x);
    Array<tfloat32_t, 2> parts;
    parts[0] = tfloat32_t::bitcast(big), parts[1] = tfloat32_t::bitcast(small);
    return parts;
  }
};
#endif
