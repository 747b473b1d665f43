// A TRMM's tiles multiply the zeros beside the triangle's diagonal too, and 0 times an infinity or
// a NaN is NaN. A small kernel after it finds the outputs that this spoiled, and computes them
// again. To it, D[row, column] sums triangle[row, k] * dense[k, column]; for a triangle on the
// right, rows and columns are D's columns and rows.
struct TriangleRepair {
  struct Matrix {
    float *data;
    long long outer_stride, inner_stride;  // in elements, as indexed above
  };

  Matrix triangle, dense, d;
  int order, columns;
  int band;  // the rows of one tile
  bool low_k, unit, conjugate;
  float alpha;

  static constexpr int kThreads = 128;

  // From a tiletune_product, and whether the triangle, the dense factor and D are row-major.
  template <class Product>
  static __host__ __device__ TriangleRepair of(const Product &p, bool right,
                                               const bool (&row_major)[3]) {
    auto view = [&](const void *data, long long ld, bool by_rows) -> Matrix {
      return {(float *)data, by_rows != right ? ld : 1, by_rows != right ? 1 : ld};
    };
    return {view(right ? p.b : p.a, right ? p.ldb : p.lda, row_major[0]),
            view(right ? p.a : p.b, right ? p.lda : p.ldb, row_major[1]),
            view(p.d, p.ldd, row_major[2]), p.k, right ? p.m : p.n};
  }

  // A thread for each column of each band.
  __host__ __device__ long long blocks() const {
    return (long long)((order + band - 1) / band) * ((columns + kThreads - 1) / kThreads);
  }
};
