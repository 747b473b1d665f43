// Arguments that the kernels of several families, and their launchers, share.

#define HOST_DEVICE __host__ __device__ __forceinline__

// An operand's f32 scales. A stride is 0 where one scale holds all along.
struct Scales {
  const float *data;
  long long expert_stride;
  int row_stride, k_stride;  // between rows or blocks of them, and between blocks along k

  HOST_DEVICE const float *of(int expert, int row, int k_block = 0) const {
    return data + expert * expert_stride + (long long)row * row_stride +
           (long long)k_block * k_stride;
  }
};

// The expert of each slot. Token t has the slots from t * top_k on.
struct ExpertIds {
  const void *data;
  int bytes, experts;

  // It is `experts` for an id that is not among them.
  HOST_DEVICE int of(int slot) const {
    long long id = bytes == 8 ? static_cast<const long long *>(data)[slot]
                              : static_cast<const int *>(data)[slot];
    return id < 0 || id > experts ? experts : int(id);
  }
};

// Where the rows of a product come from, when each is one slot of a token.
struct Gather {
  const char *data;
  unsigned row_bytes;
  int top_k;
  const int *tokens;  // of each row; or null if the rows are the slots, unsorted

  HOST_DEVICE int token_of(int row) const { return tokens ? tokens[row] : row / top_k; }
};

// Of the kernels in quantize.cuh: row r of `to` is row from.token_of(r), of `width` elements.
struct QuantizeParameters {
  Gather from;
  char *to;
  Scales scales;
  int rows, width;
  long long ld;  // of `to`
};
constexpr int kQuantizeThreads = 128, kQuantizeVectors = 4;  // of 16 bytes, for each thread
