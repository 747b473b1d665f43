{% set bf16 = config.dtype == "bf16" %}
// ---- Widening 4-bit codes ----------------------------------------------------------------------
// Nibbles i and i + 4 of a word are neighbours along k, and become one pair of 16-bit numbers.
//
// Every code is widened exactly. If the scale then goes on the sums, the code is also divided by
// kShrink, to less than 1, so that no product overflows where that with the scaled weight does not.

// (a & mask) | b. Written out in C++, it costs a move of the mask each time.
DEVICE u32 mask_and_merge(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 234;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// Of pairs of 16-bit numbers. Before sm90, bf16 has neither a sum nor a product of its own.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.{{ config.dtype }}x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

constexpr u32 kBoth = 0x00010001, kSigns = 0x8000 * kBoth;
{% if config.packed.codes == "e2m1" %}
using Scale = unsigned char;
constexpr int kShrink = kScalesSums ? 8 : 1;

// An e8m0 scale is an f32's exponent; but 0 is 2^-127, and 255 is NaN, as 0 times infinity is.
DEVICE float scale_of(u32 bits) {
  float scale = __uint_as_float(max(bits << 23, 1u << 22));
  return fmaf(scale, 0, scale);
}

// The pair of scales that goes on the weights. Only bf16 has the range for one.
DEVICE u32 scale_pair(u32 bits) {
  u32 scales = max(bits * (kBoth << 7), kBoth << 6);
  return fma_pairs(scales, 0, scales);
}

// With its two bits of exponent as the lowest of a {{ config.dtype }}'s, a code is its value over a power of
// two, whether it is subnormal or not. Packing has left the first three codes' bits in a bf16's
// pattern, and the last one's in the gaps. A product copies those to their places.
DEVICE u32 place_codes(u32 word, int nibble) {
  u32 bits = nibble < 3 ? word << 3 * nibble : (word >> 7 & 0xD8 * kBoth) * 0x821;
  bits &= 0x81C0 * kBoth;
  return {{ "bits" if bf16 else "bits * 9 & 0x8E00 * kBoth" }};
}

DEVICE u32 widen_codes(u32 word, int nibble, u32) {
  constexpr u32 kFactor = {{ "(kScalesSums ? 0x7D00 : 0x7E80)" if bf16 else "0x6800" }} * kBoth;  // 2^{{ 126 if bf16 else 14 }} / kShrink
  return fma_pairs(place_codes(word, nibble), kFactor, kSigns);
}
{% if bf16 %}

// A scale of 1 or less, times that 2^126, is still a bf16. So one product can do the work of two.
constexpr u32 kSmallScales = 128;

DEVICE u32 widen_and_scale(u32 word, int nibble, u32 scale) {
  return fma_pairs(place_codes(word, nibble), scale * (kBoth << 7) + (126 * kBoth << 7), kSigns);
}
{% endif %}
{% else %}
using Scale = u16;
constexpr int kShrink = kScalesSums ? 16 : 1;

DEVICE float scale_of(u32 bits) { return widen(Output(bits)); }
DEVICE u32 scale_pair(u32 bits) { return bits * kBoth; }

// The lowest bit of kBase is worth 1 / kShrink. So with a code in its low bits it is larger by that
// code, and subtracting it with the zero point there leaves their difference.
DEVICE u32 widen_codes(u32 word, int nibble, u32 zero) {
  constexpr u32 kBase = (kScalesSums ? {{ "0x4100 : 0x4300" if bf16 else "0x5400 : 0x6400" }}) * kBoth;
  constexpr u32 kOnes = {{ "0x3F80" if bf16 else "0x3C00" }} * kBoth;
  u32 biased = mask_and_merge(word >> 4 * nibble, 15 * kBoth, kBase);
  return fma_pairs(biased, kOnes, zero * kBoth + (kSigns | kBase));
}
{% endif %}
