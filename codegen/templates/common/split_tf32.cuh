// An f32 as the sum of two tf32 numbers, so that three tensor-core products stand for one in f32.
struct Tf32Parts {
  unsigned big, small;  // the tensor cores ignore the last 13 bits
};

// Both parts have the sign of x, so the three products never overflow in opposite directions. The
// big part is always finite: an infinity there would meet the other factor's small part, which may
// be 0, and give NaN. So infinity and NaN travel in the small part, which meets only a big one.
__host__ __device__ __forceinline__ Tf32Parts split_tf32(float x) {
  constexpr float kLargestTf32 = 0x1.ffcp127f;
  union {
    float value;
    unsigned bits;
  } big = {x}, small;
  big.bits &= 0xFFFFE000;
  big.value = fmaxf(fminf(big.value, kLargestTf32), -kLargestTf32);
  small.value = x - big.value;
  // Rounds to nearest; but not the largest f32 up to infinity, nor a NaN into a zero.
  if (fabsf(x) < kLargestTf32) small.bits += 0x1000;
  return {big.bits, small.bits};
}
