// ---- Holding a call against its plan -----------------------------------------------------------

namespace {

// Copies a caller's arguments into `call`, checks the sizes, and adds what the plan decides.
int complete(const Plan &plan, const tiletune_arguments *given, tiletune_arguments &call) {
  const Product &product = *plan.product;
  // A caller of format 1's problems may have been built with a header whose structure ends early.
  bool format_1 = !(product.flags & ~{{ FORMAT_1_FLAGS }}u);
  call = {};
  memcpy(&call, given, format_1 ? offsetof(tiletune_arguments, scale_a_strides) : sizeof call);
  const tiletune_product &p = call.product;
  if (!plan.bundle->prepared) return fail(TILETUNE_BAD_ARGUMENTS, "call tiletune_prepare first");
  // An expert layer may get no token, and then has nothing to do.
  if (!plan.serves(p.m, p.n, p.k) && !(product.kind == "moe" && p.m == 0)) {
    return fail(TILETUNE_BAD_ARGUMENTS, "the plan is not for " + to_string(p.m) + "x" +
                                            to_string(p.n) + "x" + to_string(p.k) + "; look that up");
  }
  bool grouped = product.kind == "grouped" || product.kind == "moe";
  call.batch = grouped ? 1 : product.count;
  call.groups = grouped ? product.count : 0;
  call.scale_step = product.flags & TILETUNE_ROW_TENSOR_SCALES   ? 2
                    : product.flags & TILETUNE_TENSOR_ROW_SCALES ? 3
                                                                 : bool(product.flags & TILETUNE_ROW_SCALES);
  call.layer.top_k = product.flags / TILETUNE_TOP_K(1);
  std::copy_n(plan.options, 8, call.options);
  return TILETUNE_OK;
}

int check_presence(const char *name, bool given, bool needed) {
  if (given == needed) return TILETUNE_OK;
  return fail(TILETUNE_BAD_ARGUMENTS, string("the plan's problem ") + (needed ? "needs " : "has no ") + name);
}

// A kernel was verified on packed matrices, and may count on the alignment that their rows have.
// `width` is the extent that is contiguous in memory.
int check_matrix(const char *name, const void *data, int64_t size, int64_t width, int64_t ld,
                 int64_t stride = 0) {
  if (ld < width || stride < 0) {
    return fail(TILETUNE_BAD_ARGUMENTS, string(name) + " has the leading dimension " + to_string(ld) +
                                            " and the stride " + to_string(stride) +
                                            "; they must be at least " + to_string(width) + " and 0");
  }
  int64_t bytes = std::min<int64_t>(16, (width & -width) * size);
  if ((intptr_t(data) | ld * size | stride * size) % bytes == 0) return TILETUNE_OK;
  return fail(TILETUNE_MISALIGNED, string("the address and the strides of ") + name +
                                       " must be multiples of " + to_string(bytes) + " bytes");
}

// Strides that were left at 0 would give every block the first one's scale.
int check_strides(const char *name, const void *scales, const tiletune_strides &strides, int32_t k) {
  auto fits = [](int64_t stride) { return 0 <= stride && stride <= INT32_MAX; };
  if (!scales || (fits(strides.outer) && fits(strides.k) && (strides.k || k <= 128))) return TILETUNE_OK;
  return fail(TILETUNE_BAD_ARGUMENTS, string(name) + " must say how the block scales lie in memory");
}

// Where a call has a tensor. One without a leading dimension of its own is packed.
struct Argument {
  const char *name;
  const void *data;
  const int64_t *ld = nullptr;
  int64_t stride = 0;
};

int check_operands(const Product &product, const tiletune_arguments &call) {
  const tiletune_product &p = call.product;
  bool listed = !product.sizes.empty();
  CHECK(check_presence("beta", call.beta != 0, product.flags & TILETUNE_SOURCE));
  CHECK(check_presence("offsets", call.offsets, product.kind == "grouped" && !listed));
  CHECK(check_presence("products", call.products, listed));

  const Argument arguments[] = {
      {"a", p.a, &p.lda, call.stride_a},
      {"b", p.b, &p.ldb, call.stride_b},
      {"c", call.beta != 0 ? p.c : nullptr, &p.ldc, call.stride_c},
      {"d", p.d, &p.ldd, call.stride_d},
      {"bias", call.bias},
      {"scale_a", call.scale_a},
      {"scale_b", call.scale_b},
      {"group_scales_b", call.group_scales_b},
      {"zeros_b", call.zeros_b},
      {"down", call.layer.down, &call.layer.ld_down, call.layer.stride_down},
      {"bias_down", call.layer.bias_down},
      {"scale_down", call.layer.scale_down},
      {"group_scales_down", call.layer.group_scales_down},
      {"zeros_down", call.layer.zeros_down},
      {"expert_ids", call.layer.expert_ids},
      {"routing_weights", call.layer.routing_weights},
  };
  bool quantizes = product.flags & TILETUNE_BLOCK_SCALES && !call.scale_a;
  bool has_words = product.tensors.count("group_scales_b");
  for (const auto &[name, data, ld, stride] : arguments) {
    if (listed && ld) continue;  // those matrices are described on the device
    if (quantizes && !strcmp(name, "scale_a")) continue;
    auto found = product.tensors.find(name);
    CHECK(check_presence(name, data, found != product.tensors.end()));
    if (!data) continue;
    auto [bytes, side, stacked] = found->second;
    if (quantizes && !strcmp(name, "a")) bytes = product.output_size;
    int64_t width = side == 'm' ? p.m : side == 'n' ? p.n : side == 'k' ? p.k : 1;
    if (has_words && (!strcmp(name, "b") || !strcmp(name, "down"))) width /= kWordCodes;
    CHECK(check_matrix(name, data, bytes, width, ld ? *ld : width, stacked * stride));
  }
  if (product.kind == "moe" && call.layer.id_bytes != 4 && call.layer.id_bytes != 8) {
    return fail(TILETUNE_BAD_ARGUMENTS, "layer.id_bytes must be 4 or 8");
  }
  if (!(product.flags & TILETUNE_BLOCK_SCALES)) return TILETUNE_OK;
  CHECK(check_strides("scale_a_strides", call.scale_a, call.scale_a_strides, p.k));
  CHECK(check_strides("scale_b_strides", call.scale_b, call.scale_b_strides, p.k));
  return check_strides("scale_down_strides", call.layer.scale_down, call.layer.scale_down_strides, p.n);
}

}  // namespace
