// ---- What dispatch.txt says --------------------------------------------------------------------

namespace {

constexpr int kFormatVersion = 2;

// Paths within the bundle. A kernel whose code is inside its library has the image "-".
struct Build {
  string library, image;
};

struct Kernel {
  string name;
  std::map<int, Build> builds;  // by compute capability
  tiletune_kernel opened = {};
  size_t (*workspace)(const tiletune_kernel *, const tiletune_arguments *) = nullptr;
  int (*launch)(const tiletune_kernel *, const tiletune_arguments *, void *) = nullptr;
};

struct Product;

// The multiples of `multiple` from `first` to `last`.
struct Span {
  int32_t first = 0, last = 0, multiple = 1;

  bool holds(int32_t size) const { return first <= size && size <= last && size % multiple == 0; }
};

// As a product's k: it is a TRMM whose m and n vary apart, and k is the one on the triangle's side.
constexpr int32_t kTriangleOrder = -1;

// The kernel for a span of sizes. `columns` is the span of n, where that varies apart from m.
struct Plan : tiletune_plan {
  Span sizes, columns;
  int32_t options[8];
  size_t kernel_index;
  string vendor;
  const tiletune_bundle *bundle;
  const Product *product;
  const Kernel *code;

  bool serves(int32_t m, int32_t n, int32_t k) const;
};

// One of a problem's tensors, as far as a call is held against it.
struct Tensor {
  int32_t element_bytes;
  char contiguous;  // m, n or k, whichever has neighbours in memory; or 1
  bool stacked;     // it has a copy for each matrix of a batch, or for each expert
};

// A problem at any size. The extents that vary, all together, are 0.
struct Product {
  string kind, dtype, layout;
  uint32_t flags;
  int32_t m, n, k, count, operand_size, output_size;
  std::vector<int32_t> sizes;
  std::map<string, Tensor> tensors;
  std::vector<Plan> plans;  // the first that serves is the one to use

  bool is(const tiletune_problem &p) const {
    return (!n || n == p.n) && (k <= 0 || k == p.k) && flags == p.flags &&
           count == std::max(p.count, 1) && p.kind && kind == p.kind && p.dtype &&
           dtype == p.dtype && p.layout && layout == p.layout && sizes.empty() == !p.sizes &&
           std::equal(sizes.begin(), sizes.end(), p.sizes);
  }
};

bool Plan::serves(int32_t m, int32_t n, int32_t k) const {
  if (product->k == kTriangleOrder) {
    return sizes.holds(m) && columns.holds(n) && k == (product->flags & TILETUNE_RIGHT ? n : m);
  }
  int32_t size = product->m ? n : m;
  auto is = [&](int32_t tuned, int32_t given) { return given == (tuned ? tuned : size); };
  return sizes.holds(size) && is(product->m, m) && is(product->n, n) && is(product->k, k);
}

}  // namespace

struct tiletune_bundle {
  string folder, timed_on, warning;
  std::map<string, uint32_t> checksums;
  std::vector<Kernel> kernels;
  std::vector<Product> products;
  int packed_layout = TILETUNE_PACKED_LAYOUT;  // that its kernels read
  int device = -1, capability = 0;
  void *context = nullptr;
  std::mutex preparing;
  std::atomic<bool> prepared = false;
};

namespace {

uint32_t adler32(const string &bytes) {
  uint64_t low = 1, high = 0;
  for (size_t at = 0; at < bytes.size(); low %= 65521, high %= 65521) {
    for (size_t end = std::min(bytes.size(), at + (1 << 20)); at < end; ++at) {
      high += low += uint8_t(bytes[at]);
    }
  }
  return high << 16 | low;
}

int bad_file(const tiletune_bundle &bundle, const string &name, const string &complaint) {
  return fail(TILETUNE_BAD_BUNDLE,
              bundle.folder + "/" + name + " " + complaint + "; copy or export the bundle again");
}

int read_file(const tiletune_bundle &bundle, const string &name, string &bytes) {
  std::ifstream file(bundle.folder + "/" + name, std::ios::binary);
  std::ostringstream content;
  if (!(content << file.rdbuf())) return bad_file(bundle, name, "is missing, empty or unreadable");
  bytes = content.str();
  return TILETUNE_OK;
}

// The list for a product that tiletune 0.1.0 wrote, whose records have none.
void list_format_1_tensors(Product &p) {
  bool right = p.flags & TILETUNE_RIGHT, by_row = p.flags & TILETUNE_ROW_SCALES;
  bool batched = p.kind != "grouped" && p.count > 1;
  p.tensors["a"] = {p.operand_size, p.layout[right] == 'r' ? 'k' : 'm', batched};
  p.tensors["b"] = {p.operand_size, p.layout[!right] == 'r' ? 'n' : 'k', p.count > 1};
  p.tensors["d"] = {p.output_size, 'n', batched};
  if (p.flags & TILETUNE_SOURCE) p.tensors["c"] = p.tensors["d"];
  if (p.flags & TILETUNE_BIAS) p.tensors["bias"] = {p.output_size, 'n', false};
  if (by_row || p.flags & TILETUNE_TENSOR_SCALES) {
    p.tensors["scale_a"] = {4, by_row ? 'm' : '1', false};
    p.tensors["scale_b"] = {4, by_row ? 'n' : '1', false};
  }
}

// A build belongs to the last kernel before it, and a plan to the last product.
bool read_record(tiletune_bundle &bundle, const string &word, std::istream &in) {
  if (word == "device") return bool(std::getline(in >> std::ws, bundle.timed_on));
  if (word == "packed") return bool(in >> bundle.packed_layout);
  if (word == "kernel") return bool(in >> bundle.kernels.emplace_back().name);
  if (string path; word == "file") return in >> path && in >> bundle.checksums[path];
  if (int capability; word == "build" && !bundle.kernels.empty() && in >> capability) {
    Build &build = bundle.kernels.back().builds[capability];
    return bool(in >> build.library >> build.image);
  }
  if (word == "product") {
    Product &p = bundle.products.emplace_back();
    in >> p.kind >> p.dtype >> p.layout >> p.flags >> p.m >> p.n >> p.k >> p.count;
    if (!(in >> p.operand_size >> p.output_size)) return false;
    for (int32_t extent; in >> extent;) p.sizes.push_back(extent);
    if (p.layout.size() != 2) return false;
    in.clear();
    for (string name; in >> name;) {
      Tensor &tensor = p.tensors[name];
      if (!(in >> tensor.element_bytes >> tensor.contiguous >> tensor.stacked)) return false;
    }
    if (p.tensors.empty()) list_format_1_tensors(p);
    return p.sizes.empty() || p.sizes.size() == 3 * size_t(p.count);
  }
  if (word == "plan" && !bundle.products.empty()) {
    Plan &p = bundle.products.back().plans.emplace_back();
    in >> p.sizes.first >> p.sizes.last >> p.sizes.multiple >> p.kernel_index >> p.vendor;
    for (int32_t &option : p.options) in >> option;
    if (bundle.products.back().k == kTriangleOrder) {
      in >> p.columns.first >> p.columns.last >> p.columns.multiple;
    }
    return in && p.sizes.multiple > 0 && p.columns.multiple > 0 &&
           p.kernel_index < bundle.kernels.size();
  }
  return false;
}

// Each device record begins the section of one GPU model. This reads one, and counts them all.
int read_dispatch(tiletune_bundle &bundle, int section, int &sections) {
  const string name = "dispatch.txt";
  string text, line, word;
  CHECK(read_file(bundle, name, text));
  std::istringstream lines(text);
  int version = 0;
  uint32_t checksum = 0;
  std::getline(lines, line);
  std::istringstream(line) >> word >> version >> checksum;
  if (word == "tiletune" && version > kFormatVersion) {
    return fail(TILETUNE_BAD_BUNDLE,
                bundle.folder + " has format version " + to_string(version) + ", and this library " +
                    "reads " + to_string(kFormatVersion) + "; link with the bundle's own library");
  }
  bool intact = version > 0 && checksum == adler32(text.substr(line.size()));
  for (sections = 0; intact && std::getline(lines, line);) {
    std::istringstream fields(line);
    intact = bool(fields >> word);
    sections += word == "device";
    if (intact && sections == section + 1) intact = read_record(bundle, word, fields);
  }
  if (!intact || bundle.kernels.empty()) return bad_file(bundle, name, "is damaged");
  if (bundle.packed_layout != TILETUNE_PACKED_LAYOUT) {
    return fail(TILETUNE_BAD_BUNDLE, bundle.folder + " has kernels for packed layout " +
                                         to_string(bundle.packed_layout) + ", and this library packs " +
                                         to_string(TILETUNE_PACKED_LAYOUT) +
                                         "; link with the bundle's own library");
  }

  for (Product &product : bundle.products) {
    for (Plan &plan : product.plans) {
      plan.bundle = &bundle, plan.product = &product, plan.code = &bundle.kernels[plan.kernel_index];
      plan.kernel = plan.code->name.c_str();
      plan.faster_vendor = plan.vendor == "-" ? nullptr : plan.vendor.c_str();
    }
  }
  return TILETUNE_OK;
}

}  // namespace
