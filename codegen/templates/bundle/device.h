// ---- The device, and loading kernels onto it ---------------------------------------------------

namespace {

constexpr int kNotFound = 500, kMajorAttribute = 75, kMinorAttribute = 76, kRelaxedCapture = 2;

// The driver is looked up when it is first needed, so that look-ups work where there is none.
void *driver_symbol(const char *name) {
  static void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver ? dlsym(driver, name) : nullptr;
}

#define DRIVER(function, ...)                                                          \
  [](auto... values) {                                                                 \
    static auto entry = (int (*)(decltype(values)...))driver_symbol(#function);        \
    return entry ? entry(values...) : kNotFound;                                       \
  }(__VA_ARGS__)

int cuda_failure(const string &action, int error) {
  const char *meaning = nullptr;
  DRIVER(cuGetErrorString, error, &meaning);
  return fail(TILETUNE_CUDA_ERROR, action + " failed with CUDA error " + to_string(error) +
                                       (meaning ? " (" + string(meaning) + ")" : ""));
}

// The caller's thread may be on another device, or on none yet.
class InContext {
 public:
  explicit InContext(void *context) {
    void *current = nullptr;
    DRIVER(cuCtxGetCurrent, &current);
    pushed_ = current != context && !DRIVER(cuCtxPushCurrent_v2, context);
  }
  ~InContext() {
    if (void *popped; pushed_) DRIVER(cuCtxPopCurrent_v2, &popped);
  }

 private:
  bool pushed_;
};

int check_device(tiletune_bundle &bundle) {
  int device = 0, major = 0, minor = 0;
  char name[256] = {};
  if (DRIVER(cuInit, 0u) || DRIVER(cuDeviceGet, &device, bundle.device) ||
      DRIVER(cuDeviceGetName, name, int(sizeof name - 1), device) ||
      DRIVER(cuDeviceGetAttribute, &major, kMajorAttribute, device) ||
      DRIVER(cuDeviceGetAttribute, &minor, kMinorAttribute, device)) {
    return fail(TILETUNE_NO_DEVICE, "there is no usable CUDA device " + to_string(bundle.device));
  }
  bundle.capability = 10 * major + minor;
  for (const Kernel &kernel : bundle.kernels) {
    if (kernel.builds.count(bundle.capability)) continue;
    string built, here = "sm" + to_string(bundle.capability);
    for (auto &build : kernel.builds) built += (built.empty() ? "sm" : " and sm") + to_string(build.first);
    return fail(TILETUNE_WRONG_ARCHITECTURE, bundle.folder + " holds code for " + built +
                                                 ", and the " + name + " is " + here +
                                                 "; tune on this GPU, or with --arch " + here);
  }
  if (bundle.timed_on != name) {
    bundle.warning = bundle.folder + " was timed on the " + bundle.timed_on + ", and this GPU is the " +
                     name + "; its kernels are right here, but others may be faster";
    for (Product &product : bundle.products) {
      for (Plan &plan : product.plans) plan.faster_vendor = nullptr;
    }
  }
  return TILETUNE_OK;
}

int load_kernel(const tiletune_bundle &bundle, Kernel &kernel, const std::map<string, string> &files) {
  const Build &build = kernel.builds.at(bundle.capability);
  void *library = dlopen((bundle.folder + "/" + build.library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail(TILETUNE_BAD_BUNDLE, string("cannot load ") + dlerror());
  bool bare = build.image != "-";
  auto function = [&](const char *suffix) {
    return dlsym(library, ((bare ? "image" : kernel.name) + suffix).c_str());
  };
  auto open = (int (*)(tiletune_kernel *))function("_open");
  kernel.workspace = (decltype(kernel.workspace))function("_workspace");
  kernel.launch = (decltype(kernel.launch))function("_launch");
  if (!open || !kernel.workspace || !kernel.launch) {
    return bad_file(bundle, build.library, "lacks " + kernel.name);
  }
  kernel.opened = {bare ? files.at(build.image).data() : nullptr, kernel.name.c_str()};
  int error = open(&kernel.opened);
  return error ? cuda_failure("opening " + kernel.name, error) : TILETUNE_OK;
}

int load_kernels(tiletune_bundle &bundle) {
  std::map<string, string> files;
  for (const Kernel &kernel : bundle.kernels) {
    const Build &build = kernel.builds.at(bundle.capability);
    for (const string &name : {build.library, build.image}) {
      if (name == "-" || files.count(name)) continue;
      CHECK(read_file(bundle, name, files[name]));
      if (adler32(files[name]) != bundle.checksums[name]) return bad_file(bundle, name, "is damaged");
    }
  }
  int device = 0;
  DRIVER(cuDeviceGet, &device, bundle.device);
  if (int error = DRIVER(cuDevicePrimaryCtxRetain, &bundle.context, device)) {
    return cuda_failure("making a context", error);
  }
  InContext scope(bundle.context);
  // An engine's first call may come while it captures a graph, which loading must not disturb.
  int mode = kRelaxedCapture, status = TILETUNE_OK;
  DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  for (Kernel &kernel : bundle.kernels) {
    if (!status) status = load_kernel(bundle, kernel, files);
  }
  DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  bundle.prepared = !status;
  return status;
}

}  // namespace
