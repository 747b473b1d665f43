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

typedef struct {
  tiletune_product product;  // for experts, m is the total of all rows
  int32_t batch, groups;
  int64_t stride_a, stride_b, stride_c, stride_d;  // between batches; stride_b between experts
  double alpha, beta;
  const void *bias;                  // n elements, or null
  const int32_t *offsets;            // experts: each group's end row
  const tiletune_product *products;  // a list of sizes: one for each group
  const float *scale_a, *scale_b;    // for a's rows and b's columns (of each expert), or null
  int32_t scale_step;                // 1; or 0 for one scale a matrix
  void *workspace;                   // NAME_workspace bytes, aligned to 256, and this stream's own
  int32_t options[8];                // the launch axes, in the family's order
} tiletune_arguments;

// The caller sets the first two members, and NAME_open the others, for the current device.
typedef struct {
  const void *image;  // a cubin, for a kernel that is not inside the library; NAME is then "image"
  const char *name;   // of the kernel in that cubin
  int32_t sms;
  int32_t resident_blocks;  // on one multiprocessor
  uint64_t state[16];       // the launcher's own
} tiletune_kernel;
