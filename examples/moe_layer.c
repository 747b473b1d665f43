// Runs a bf16 mixture-of-experts layer of a bundle from C, and checks the result.
//
//   tune run --problem moe --shape 16x768x2048 --groups 128 --top-k 8 --out tuned
//   tune export tuned --format bundle
//   nvcc moe_layer.c -Ituned/bundle/include -Ltuned/bundle/lib -ltiletune -o moe_layer
//   LD_LIBRARY_PATH=tuned/bundle/lib ./moe_layer tuned/bundle 16 768 2048 128 8

#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tiletune.h"

static void require(int holds, const char *complaint) {
  if (holds) return;
  fprintf(stderr, "error: %s\n", complaint);
  exit(1);
}

static void cuda(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }
static void tiletune(int status) { require(status == TILETUNE_OK, tiletune_error()); }

static void *on_host(size_t bytes) {
  void *host = malloc(bytes);
  require(host != NULL, "out of memory");
  return host;
}

static void *uploaded(const void *host, size_t bytes) {
  void *device;
  cuda(cudaMalloc(&device, bytes));
  cuda(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice));
  return device;
}

// A bf16 array on the device, with one value throughout.
static void *filled(size_t count, float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint16_t *host = (uint16_t *)on_host(2 * count);
  for (size_t i = 0; i < count; ++i) host[i] = (uint16_t)(bits >> 16);
  void *device = uploaded(host, 2 * count);
  free(host);
  return device;
}

int main(int argc, char **argv) {
  require(argc == 7, "usage: moe_layer BUNDLE TOKENS WIDTH HIDDEN EXPERTS TOP_K");
  int tokens = atoi(argv[2]), width = atoi(argv[3]), hidden = atoi(argv[4]);
  int experts = atoi(argv[5]), top_k = atoi(argv[6]);

  tiletune_bundle *bundle;
  tiletune(tiletune_open(argv[1], 0, &bundle));
  tiletune(tiletune_prepare(bundle));
  tiletune_problem problem = {"moe", "bf16", "rc", tokens, width, hidden, experts,
                              TILETUNE_SILU | TILETUNE_TOP_K(top_k), NULL};
  const tiletune_plan *plan = tiletune_lookup(bundle, &problem);
  require(plan != NULL, "the bundle has no such layer");

  // The last id of the cycle is no expert's, as under expert parallelism, and adds nothing.
  size_t slots = (size_t)tokens * top_k, outputs = (size_t)tokens * hidden;
  int32_t *ids = (int32_t *)on_host(4 * slots);
  float *shares = (float *)on_host(4 * slots);
  for (size_t slot = 0; slot < slots; ++slot) {
    ids[slot] = (int32_t)(slot % (experts + 1));
    shares[slot] = 1.0f / (float)(1 + slot % 3);
  }

  tiletune_arguments call;
  memset(&call, 0, sizeof call);
  call.product.m = tokens, call.product.n = width, call.product.k = hidden;
  call.product.a = filled(outputs, 1), call.product.lda = hidden;
  call.product.d = filled(outputs, -1), call.product.ldd = hidden;
  call.product.ldb = hidden, call.stride_b = (int64_t)2 * width * hidden;
  call.product.b = filled(experts * call.stride_b, 1);
  call.layer.ld_down = width, call.layer.stride_down = (int64_t)hidden * width;
  call.layer.down = filled(experts * call.layer.stride_down, 1);
  call.layer.expert_ids = uploaded(ids, 4 * slots), call.layer.id_bytes = 4;
  call.layer.routing_weights = (const float *)uploaded(shares, 4 * slots);

  size_t workspace_bytes;
  tiletune(tiletune_workspace(plan, &call, &workspace_bytes));
  cuda(cudaMalloc(&call.workspace, workspace_bytes));
  cudaStream_t stream;
  cuda(cudaStreamCreate(&stream));
  tiletune(tiletune_launch(plan, &call, stream));
  cuda(cudaStreamSynchronize(stream));

  // The gate and the up projection both give `hidden`, which is so large that SiLU keeps it.
  uint16_t *results = (uint16_t *)on_host(2 * outputs);
  cuda(cudaMemcpy(results, call.product.d, 2 * outputs, cudaMemcpyDeviceToHost));
  for (size_t i = 0; i < outputs; ++i) {
    float expected = 0, found;
    for (size_t slot = i / hidden * top_k; slot < (i / hidden + 1) * top_k; ++slot) {
      if (ids[slot] < experts) expected += shares[slot] * width * hidden * hidden;
    }
    uint32_t bits = (uint32_t)results[i] << 16;
    memcpy(&found, &bits, sizeof found);
    require(0.98f * expected <= found && found <= 1.02f * expected, "a result is wrong");
  }
  printf("%s: all %zu results are right\n", plan->kernel, outputs);
  tiletune_close(bundle);
  return 0;
}
