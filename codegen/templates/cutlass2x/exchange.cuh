// Stands in for the epilogue's output iterator, and stores each tile column-major. Its accesses
// are single elements, which suits the few rows of D for which an exchange pays.
template <class Stock>
class TransposedTiles {
 public:
  using ThreadMap = typename Stock::ThreadMap;
  using Element = typename Stock::Element;
  using Fragment = typename Stock::Fragment;
  using Layout = cutlass::layout::ColumnMajor;
  using TensorRef = cutlass::TensorRef<Element, Layout>;
  using ConstTensorRef = typename TensorRef::ConstTensorRef;
  static constexpr int kElementsPerAccess = Stock::kElementsPerAccess;
  static constexpr int kIterations = Stock::kIterations;

  struct Params {
    int64_t stride = 0;
    Params() = default;
    __host__ __device__ Params(const Layout &layout) : stride(layout.stride(0)) {}
  };

  __device__ TransposedTiles(const Params &params, Element *data, cutlass::MatrixCoord extent,
                             int thread, cutlass::MatrixCoord origin, const int * = nullptr)
      : data_(data), stride_(params.stride), extent_(extent),
        first_(origin + ThreadMap::initial_offset(thread)) {}

  __device__ void load(Fragment &fragment) const {
    for_each([&](int index, Element *address) { fragment[index] = *address; });
  }

  __device__ void store(const Fragment &fragment) const {
    for_each([&](int index, Element *address) { *address = fragment[index]; });
  }

  __device__ TransposedTiles &operator+=(int iterations) {
    first_.row() += iterations * ThreadMap::Shape::kRow;
    return *this;
  }

  __device__ TransposedTiles &operator++() { return *this += 1; }

 private:
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int kColumns = ThreadMap::Iterations::kColumn;
#pragma unroll
    for (int index = 0; index < int(Fragment::kElements); ++index) {
      int access = index / kElementsPerAccess;
      int row = first_.row() + access / kColumns * ThreadMap::Delta::kRow;
      int column = first_.column() + access % kColumns * ThreadMap::Delta::kColumn +
                   index % kElementsPerAccess;
      if (row < extent_.row() && column < extent_.column()) {
        visit(index, data_ + row + column * stride_);
      }
    }
  }

  Element *data_;
  int64_t stride_;
  cutlass::MatrixCoord extent_, first_;
};

template <class E>
using TransposedEpilogue = cutlass::epilogue::threadblock::Epilogue<
    typename E::Shape, typename E::WarpMmaOperator, E::kPartitionsK,
    TransposedTiles<typename E::OutputTileIterator>, typename E::AccumulatorFragmentIterator,
    typename E::WarpTileIterator, typename E::SharedLoadIterator, typename E::OutputOp,
    typename E::Padding, E::Base::kFragmentsPerIteration>;
