// PTX instructions, as the PTX ISA describes them. Each takes its operands in the order of its text.

namespace ptx {

using emulator::exchange, emulator::lane, emulator::require;

// A 16-bit floating-point type with so many bits of fraction.
template <int Fraction>
struct Half {
  static constexpr int kBias = (1 << (14 - Fraction)) - 1;
  static constexpr unsigned kBytes = 2, kInfinity = 0x7FFF >> Fraction << Fraction;

  static float value(unsigned bits) {
    static std::vector<float> values = [] {
      std::vector<float> all(1 << 16);
      for (unsigned magnitude = 0; magnitude < 1 << 15; ++magnitude) {
        int exponent = magnitude >> Fraction, significand = magnitude % (1 << Fraction);
        if (exponent) significand += 1 << Fraction;
        float finite = std::ldexp(significand, max(exponent, 1) - kBias - Fraction);
        all[magnitude] = magnitude < kInfinity ? finite : magnitude == kInfinity ? INFINITY : NAN;
        all[magnitude | 1 << 15] = -all[magnitude];
      }
      return all;
    }();
    return values[bits & 0xFFFF];
  }

  static unsigned rounded(double x) {
    if (isnan(x)) return 0x7FFF;
    unsigned sign = std::signbit(x) << 15;
    if (isinf(x)) return sign | kInfinity;
    int exponent = max(std::ilogb(x), 1 - kBias);
    int significand = std::nearbyint(std::ldexp(std::fabs(x), Fraction - exponent));
    return sign | min(((exponent + kBias - 1) << Fraction) + significand, int(kInfinity));
  }

  static void pair(unsigned &to, float high, float low) { to = rounded(high) << 16 | rounded(low); }

  static void fma(unsigned &to, unsigned a, unsigned b, unsigned c) {
    auto half = [&](int at) { return rounded(double(value(a >> at)) * value(b >> at) + value(c >> at)); };
    to = half(16) << 16 | half(0);
  }

  // Lane 4 g + t holds rows g and g + 8 of A and of C, and column g of B. Its k are 2 t, 2 t + 1 and
  // those 8 further on; its columns of C are 2 t and 2 t + 1.
  static void mma(float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned a2,
                  unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
    struct Operands {
      unsigned a[4], b[2];
    };
    const Operands *all = exchange(Operands{{a0, a1, a2, a3}, {b0, b1}});
    auto product = [&](unsigned row, unsigned column) {
      double sum = 0;
      for (int k = 0; k < 16; ++k) {
        unsigned a = all[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
        unsigned b = all[column * 4 + k % 8 / 2].b[k / 8];
        sum += value(a >> k % 2 * 16) * value(b >> k % 2 * 16);
      }
      return sum;
    };
    unsigned row = lane() / 4, column = lane() % 4 * 2;
    d0 = c0 + product(row, column), d1 = c1 + product(row, column + 1);
    d2 = c2 + product(row + 8, column), d3 = c3 + product(row + 8, column + 1);
  }
};
using F16 = Half<10>;
using Bf16 = Half<7>;

constexpr auto cvt_rn_f16x2_f32 = F16::pair, cvt_rn_bf16x2_f32 = Bf16::pair;
constexpr auto fma_rn_f16x2 = F16::fma, fma_rn_bf16x2 = Bf16::fma;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = F16::mma;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = Bf16::mma;

inline void cvt_f32_f16(float &to, unsigned short bits) { to = F16::value(bits); }
inline void cvt_rn_f16_f32(unsigned short &to, float x) { to = F16::rounded(x); }

inline void mad_wide_u32(const char *&to, unsigned a, unsigned b, const char *from) {
  to = from + uint64_t(a) * b;
}

inline void mov_b32(unsigned &to, unsigned from) { to = from; }

inline void lop3_b32(unsigned &to, unsigned a, unsigned b, unsigned c, unsigned table) {
  to = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) to |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
}

// A copy lands as late as it may, and leaves NaNs in its place until then.
inline void cp_async_ca_shared_global(unsigned to, const void *from, unsigned bytes, unsigned read) {
  require(to % bytes == 0 && to + bytes <= emulator::smem_bytes, "cp.async to a bad address");
  require(uintptr_t(from) % bytes == 0, "cp.async from a misaligned address");
  constexpr int64_t kPoison = -1;
  require(!read || memcmp(from, &kPoison, min(bytes, 8u)), "cp.async from outside its operand");
  memset(smem + to, 0xFF, bytes);
  emulator::self().groups.back().push_back({smem + to, static_cast<const char *>(from), bytes, read});
}
constexpr auto cp_async_cg_shared_global_L2_128B = cp_async_ca_shared_global;

inline void cp_async_commit_group() { emulator::self().groups.emplace_back(); }

inline void cp_async_wait_group(unsigned pending) {
  for (auto &groups = emulator::self().groups; groups.size() > pending + 1; groups.pop_front()) {
    for (auto [to, from, bytes, read] : groups.front()) memset(to, 0, bytes), memcpy(to, from, read);
  }
}

// Bank conflicts are legal, but no kernel of ours should have one here.
template <class... Words>
void load_matrices(unsigned address, Words &...words) {
  const unsigned *rows = exchange(address);
  for (unsigned *word : {&words...}) {
    unsigned row = rows[lane() / 4], banks = 0;
    require(row % 16 == 0 && row + 16 <= emulator::smem_bytes, "ldmatrix from a bad address");
    for (int i = 0; i < 8; ++i) banks |= 1 << rows[i] / 16 % 8;
    require(banks == 0xFF, "ldmatrix has a bank conflict");
    memcpy(word, smem + row + lane() % 4 * 4, 4);
    rows += 8;
  }
}

inline void ldmatrix_sync_aligned_m8n8_x2_shared_b16(unsigned &a, unsigned &b, unsigned address) {
  load_matrices(address, a, b);
}

inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned &a, unsigned &b, unsigned &c,
                                                     unsigned &d, unsigned address) {
  load_matrices(address, a, b, c, d);
}

inline void movmatrix_sync_aligned_m8n8_trans_b16(unsigned &to, unsigned from) {
  const unsigned *all = exchange(from);
  unsigned column = lane() / 4, row = lane() % 4 * 2;
  auto element = [&](unsigned row) { return all[4 * row + column / 2] >> column % 2 * 16 & 0xFFFF; };
  to = element(row + 1) << 16 | element(row);
}

}  // namespace ptx
