// ---- Conversions between sums and stored numbers -----------------------------------------------

enum class Bf16 : u16 {};
enum class F16 : u16 {};

DEVICE double widen(double x) { return x; }
DEVICE float widen(float x) { return x; }
DEVICE float widen(Bf16 x) { return __uint_as_float(u32(x) << 16); }

DEVICE float widen(F16 x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(x)));
  return value;
}

// A warp's 8x8 matrix of 16-bit numbers, of which each thread holds a pair.
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pair));
  return pair;
}

// Eight 16-bit numbers, which one instruction can load.
template <class T>
struct alignas(16) Vector {
  T parts[8];
};

// Two neighbouring outputs, rounded to nearest, which one instruction can store.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T parts[2];

  static DEVICE Pair of(T first, T second) { return {first, second}; }
};

{% for type, suffix in (("Bf16", "bf16"), ("F16", "f16")) %}
template <>
struct Pair<{{ type }}> {
  union {
    u32 whole;
    {{ type }} parts[2];
  };

  static DEVICE Pair of(float first, float second) {
    Pair pair;
    asm("cvt.rn.{{ suffix }}x2.f32 %0, %1, %2;" : "=r"(pair.whole) : "f"(second), "f"(first));
    return pair;
  }
};
{{ "" if loop.last else "\n" }}
{%- endfor %}
