// What a layer's small kernels and its launcher share.

constexpr int kRouteThreads = 1024, kRouteCluster = 8;
constexpr int kCombineThreads = 128;

// Sorting gives each slot a row: the first expert's slots come first, and those of no expert last.
struct RouteParameters {
  ExpertIds ids;
  int slots, top_k;
  int *offsets;  // each expert's end row
  int *rows;     // of each slot
  int *tokens;   // of each row
};

struct CombineParameters {
  ExpertIds ids;
  const int *rows;  // of each slot; or null if the rows are the slots
  const float *weights;
  const void *products;  // [rows, hidden]
  void *d;
  long long ldd;
  int top_k, hidden;
};
