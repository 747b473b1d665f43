// ---- Packing 4-bit weights ---------------------------------------------------------------------

namespace {

constexpr int kWordCodes = {{ weight_formats.WORD_CODES }}, kRunCodes = {{ weight_formats.RUN_CODES }};

// For each nibble of a run's words, from the lowest on, the place along k of its code.
constexpr int kRunOrder[kRunCodes] = { {{- weight_formats.RUN_ORDER | join(", ") -}} };

// For each bit of the four nibbles in half a word, its place there if the codes are e2m1.
constexpr int kE2M1Bits[16] = { {{- weight_formats.E2M1_BITS | map("join", ", ") | join(", ") -}} };

struct WeightFormat {
  uint32_t flag;
  const char *name;
  int32_t group, scale_bytes;
  bool has_zeros, e2m1;
};

constexpr WeightFormat kWeightFormats[] = {
{% for name, format in weight_formats.WEIGHT_FORMATS.items() %}
    {TILETUNE_{{ name | upper }}_WEIGHTS, "{{ name }}", {{ format.group }}, {{ 1 if format.codes == "e2m1" else 2 }}, {{ format.has_zeros | lower }}, {{ (format.codes == "e2m1") | lower }}},
{% endfor %}
};

const WeightFormat *find_weight_format(uint32_t flag) {
  for (const WeightFormat &format : kWeightFormats) {
    if (format.flag == flag) return &format;
  }
  return nullptr;
}

int check_matrix_to_pack(const WeightFormat &format, int32_t n, int32_t k, bool has_zeros,
                         bool has_group_zeros) {
  string name = format.name;
  if (n < 1 || k < 1) return fail(TILETUNE_BAD_ARGUMENTS, "n and k must be 1 or more");
  if (k % format.group) {
    return fail(TILETUNE_BAD_ARGUMENTS, "k is " + to_string(k) + ", which " + name + "'s groups of " +
                                            to_string(format.group) + " do not divide; use a " +
                                            "format with groups that do, or 16-bit weights");
  }
  if (has_zeros == format.has_zeros && has_group_zeros == format.has_zeros) return TILETUNE_OK;
  return fail(TILETUNE_BAD_ARGUMENTS,
              name + (format.has_zeros ? " has zero points; give zeros and group_zeros"
                                       : " has no zero points; zeros and group_zeros must be null"));
}

int check_nibbles(const char *name, const uint8_t *values, size_t count) {
  int largest = *std::max_element(values, values + count);
  if (largest < 16) return TILETUNE_OK;
  return fail(TILETUNE_BAD_ARGUMENTS, string(name) + " holds " + to_string(largest) +
                                          "; give one number from 0 to 15 in each byte");
}

uint32_t scatter_e2m1(uint32_t nibbles) {
  uint32_t word = 0;
  for (int bit = 0; bit < 16; ++bit) word |= (nibbles >> bit & 0x10001) << kE2M1Bits[bit];
  return word;
}

void pack_codes(const uint8_t *codes, size_t count, bool e2m1, uint32_t *words) {
  for (const uint8_t *run = codes; run < codes + count; run += kRunCodes) {
    for (int first = 0; first < kRunCodes; first += kWordCodes) {
      uint32_t word = 0;
      for (int nibble = 0; nibble < kWordCodes; ++nibble) {
        word |= uint32_t(run[kRunOrder[first + nibble]]) << 4 * nibble;
      }
      *words++ = e2m1 ? scatter_e2m1(word) : word;
    }
  }
}

void transpose(const void *from, size_t rows, size_t columns, size_t bytes, void *to) {
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      memcpy((char *)to + (column * rows + row) * bytes,
             (const char *)from + (row * columns + column) * bytes, bytes);
    }
  }
}

}  // namespace
