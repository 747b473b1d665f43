// ---- Triangle ----------------------------------------------------------------------------------
// The triangle is always mma_a. Its other half may hold anything, NaN included, so it is replaced
// and never multiplied by zero.

// Whether the step at `k` reaches the diagonal of these rows, or goes beyond it.
DEVICE bool meets_diagonal(int row, int rows, int k) {
  return kTriangular && (kKeepsLowK ? k + kTileK > row : k < row + rows);
}

template <class T>
DEVICE T masked(T value, int row, int k, T one) {
  if (kUnitDiagonal && k == row) return one;
  return (kKeepsLowK ? k <= row : k >= row) ? value : T(0);
}
