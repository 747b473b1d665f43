// ---- Launching an expert layer -----------------------------------------------------------------
// In its arguments, m counts the tokens, k is the hidden size, n is an expert's width, and b holds
// the gate and up weights.

struct LayerWorkspace : Carver {
  int *offsets, *rows, *tokens;
  uint16_t *activated, *products;

  explicit LayerWorkspace(const tiletune_arguments &call) : Carver{call.workspace} {
    int64_t slots = int64_t(call.product.m) * call.layer.top_k, sorts = call.options[kSort];
    offsets = take<int>(sorts * call.groups);
    rows = take<int>(sorts * slots), tokens = take<int>(sorts * slots);
    activated = take<uint16_t>(slots * call.product.n);
    products = take<uint16_t>(slots * call.product.k);
  }
};

int launch_layer(const State &state, const tiletune_arguments &given, CUstream stream) {
  const tiletune_product &p = given.product;
  const tiletune_layer &layer = given.layer;
  if ((layer.id_bytes != 4 && layer.id_bytes != 8) || given.groups >= kRouteThreads ||
      int64_t(p.m) * layer.top_k > INT32_MAX) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  LayerWorkspace parts(given);
  ExpertIds ids = {layer.expert_ids, layer.id_bytes, given.groups};
  int slots = p.m * layer.top_k;
  Parameters params = {};
  params.gather.top_k = layer.top_k, params.gather.tokens = parts.tokens;
  if (given.options[kSort]) {
    RouteParameters job = {ids, slots, layer.top_k, parts.offsets, parts.rows, parts.tokens};
    CHECK(Grid(1, kRouteThreads, stream, false).launch(state.route, job));
  } else {
    params.slot_experts = ids;
  }

  tiletune_arguments call = given;
  call.offsets = parts.offsets, call.alpha = 1, call.beta = 0;
  call.product = {slots, 2 * p.n, p.k, p.a, p.b, nullptr, parts.activated, p.lda, p.ldb, 0, p.n};
  CHECK(state.product.launch(call, params, stream));

  call.product = {slots, p.k,           p.n, parts.activated, layer.down, nullptr, parts.products,
                  p.n,   layer.ld_down, 0,   p.k};
  call.stride_b = layer.stride_down, call.bias = layer.bias_down;
  call.group_scales_b = layer.group_scales_down, call.zeros_b = layer.zeros_down;
  CHECK(state.down.launch(call, params, stream));

  CombineParameters job = {ids, parts.rows, layer.routing_weights, parts.products,
                           p.d, p.ldd,      layer.top_k,           p.k};
  int64_t blocks = p.m * ceil_div(p.k, 8 * kCombineThreads);
  return Grid(blocks, kCombineThreads, stream, false).launch(state.combine, job);
}
