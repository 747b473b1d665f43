// How every tiletune kernel is called. A library exports three functions for each kernel NAME:
//
//   int    NAME_open(tiletune_kernel *kernel);           once on each device
//   size_t NAME_workspace(const tiletune_kernel *kernel, const tiletune_arguments *arguments);
//   int    NAME_launch(const tiletune_kernel *kernel, const tiletune_arguments *arguments,
//                      void *stream);
//
// An int is 0 or a CUDA error code. A launch neither allocates nor synchronises, so it can be
// captured in a graph. Pointers are to device memory; sizes and strides count elements.
#include <stddef.h>
#include <stdint.h>

// d[m,n] = alpha * a[m,k] b[k,n] + beta * c. In a TRMM the triangle is a or b, by its side.
typedef struct {
  int32_t m, n, k;
  const void *a, *b, *c;
  void *d;
  int64_t lda, ldb, ldc, ldd;
} tiletune_product;

// How an array of scales lies in memory: the elements from one scale to the next.
typedef struct {
  int64_t outer;   // along a's rows, or b's columns
  int64_t k;       // along k
  int64_t expert;  // from one expert's to the next
} tiletune_strides;

// What a whole mixture-of-experts layer takes besides a product's arguments.
typedef struct {
  const void *expert_ids;        // [m, top_k]
  const float *routing_weights;  // [m, top_k]
  int32_t id_bytes, top_k;       // an id has 4 or 8 bytes
  const void *down, *bias_down;  // the second product's weights; the others as for b
  const float *scale_down;
  const void *group_scales_down, *zeros_down;
  int64_t ld_down, stride_down;
  tiletune_strides scale_down_strides;
} tiletune_layer;

typedef struct {
  tiletune_product product;  // for experts, m is the total of all rows
  int32_t batch, groups;
  int64_t stride_a, stride_b, stride_c, stride_d;  // between batches; stride_b between experts
  double alpha, beta;
  const void *bias;                  // n elements, or null
  const int32_t *offsets;            // experts: each group's end row
  const tiletune_product *products;  // a list of sizes: one for each group
  const float *scale_a, *scale_b;    // for a's rows and b's columns (of each expert), or null
  int32_t scale_step;                // 1; 0 for one scale a matrix; 2 if only b, 3 if only a has one
  void *workspace;                   // NAME_workspace bytes, aligned to 256, and this stream's own
  int32_t options[8];                // the launch axes, in the family's order

  // Members are only ever added at the end. A bundle reads those below only for a problem that
  // needs them, so a caller that was built with an older header stays right.
  tiletune_strides scale_a_strides, scale_b_strides;  // of block scales
  // Of 4-bit weights, or null; each is packed as [experts, k / group, n]. Then b is words of 32
  // bits, which ldb and stride_b count.
  const void *group_scales_b, *zeros_b;
  tiletune_layer layer;
} tiletune_arguments;

// The caller sets the first two members, and NAME_open the others, for the current device.
typedef struct {
  const void *image;  // a cubin, for a kernel that is not inside the library; NAME is then "image"
  const char *name;   // of the kernel in that cubin
  int32_t sms;
  int32_t resident_blocks;  // on one multiprocessor
  uint64_t state[16];       // the launcher's own
} tiletune_kernel;
