// ---- Holding a call against its plan -----------------------------------------------------------

namespace {

// Checks the sizes, and adds what the plan decides.
int complete(const Plan &plan, tiletune_arguments &call) {
  const Product &product = *plan.product;
  const tiletune_product &p = call.product;
  if (!plan.bundle->prepared) return fail(TILETUNE_BAD_ARGUMENTS, "call tiletune_prepare first");
  if (!plan.serves(p.m, p.n, p.k)) {
    return fail(TILETUNE_BAD_ARGUMENTS, "the plan is not for " + to_string(p.m) + "x" +
                                            to_string(p.n) + "x" + to_string(p.k) + "; look that up");
  }
  bool grouped = product.kind == "grouped";
  call.batch = grouped ? 1 : product.count;
  call.groups = grouped ? product.count : 0;
  call.scale_step = bool(product.flags & TILETUNE_ROW_SCALES);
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
  CHECK(check_presence(name, data, true));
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

int check_operands(const Product &product, const tiletune_arguments &call) {
  const tiletune_product &p = call.product;
  bool listed = !product.sizes.empty(), experts = call.groups && !listed, batched = call.batch > 1;
  bool scaled = product.flags & (TILETUNE_TENSOR_SCALES | TILETUNE_ROW_SCALES);
  CHECK(check_presence("bias", call.bias, product.flags & TILETUNE_BIAS));
  CHECK(check_presence("beta", call.beta != 0, product.flags & TILETUNE_SOURCE));
  CHECK(check_presence("scale_a", call.scale_a, scaled));
  CHECK(check_presence("scale_b", call.scale_b, scaled));
  CHECK(check_presence("offsets", call.offsets, experts));
  CHECK(check_presence("products", call.products, listed));
  if (listed) return TILETUNE_OK;  // their matrices are described on the device

  bool right = product.flags & TILETUNE_RIGHT;
  int64_t in = product.operand_size, out = product.output_size;
  int64_t width_a = product.layout[right] == 'r' ? p.k : p.m;
  int64_t width_b = product.layout[!right] == 'r' ? p.n : p.k;
  CHECK(check_matrix("a", p.a, in, width_a, p.lda, batched * call.stride_a));
  CHECK(check_matrix("b", p.b, in, width_b, p.ldb, (batched || experts) * call.stride_b));
  CHECK(check_matrix("d", p.d, out, p.n, p.ldd, batched * call.stride_d));
  if (call.beta != 0) CHECK(check_matrix("c", p.c, out, p.n, p.ldc, batched * call.stride_c));
  if (call.bias) CHECK(check_matrix("bias", call.bias, out, p.n, p.n));
  if (call.scale_step) {
    CHECK(check_matrix("scale_a", call.scale_a, sizeof(float), p.m, p.m));
    CHECK(check_matrix("scale_b", call.scale_b, sizeof(float), p.n, p.n));
  }
  return TILETUNE_OK;
}

}  // namespace
