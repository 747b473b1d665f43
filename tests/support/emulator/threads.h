// A CUDA grid on one CPU thread. Blocks run one after another, and each of their threads is a fiber.
//
// A warp runs as far as it can, up to a barrier that holds it, before another starts; and alternate
// blocks take their warps in opposite orders. So a missing barrier gives a wrong result.

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) static char smem[256 << 10];

namespace emulator {

enum State { kReady, kInWarpOperation, kAtBarrier, kPolling, kDone, kStates };

struct Copy {
  char *to;
  const char *from;
  unsigned bytes, read_bytes;
};

struct Thread {
  jmp_buf context;
  State state;
  unsigned operations;
  std::deque<std::vector<Copy>> groups;  // the last is not yet committed
  std::deque<std::vector<std::function<void()>>> products;  // of wgmma, likewise
  alignas(16) char stack[32 << 10];
};

static Thread threads[1024];
static jmp_buf scheduler;
static void (*kernel)(const void *);
static const void *parameters;
static const char *fault;
static unsigned smem_bytes;
static unsigned long progress;

inline Thread &self() { return threads[threadIdx.x]; }
inline unsigned lane() { return threadIdx.x % 32; }

inline void pause(State state) {
  self().state = state;
  if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

inline void require(bool holds, const char *otherwise) {
  if (!holds) fault = otherwise, pause(kDone);
}

// Gives every lane the values of all the lanes of its warp.
template <class T>
const T *exchange(T value) {
  static T values[2][1024];
  T *all = values[self().operations++ % 2];
  all[threadIdx.x] = value;
  pause(kInWarpOperation);
  return all + threadIdx.x / 32 * 32;
}

static void thread_main() {
  for (pause(kDone);; pause(kDone)) kernel(parameters);
}

__attribute__((noinline)) static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(self().context, 1);
}

__attribute__((noinline)) static void create(unsigned thread) {
  ucontext_t context;
  threadIdx.x = thread;
  getcontext(&context);
  context.uc_stack = {self().stack, 0, sizeof self().stack};
  makecontext(&context, thread_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until each of its threads has ended, or waits for another warp.
static void run_warp(unsigned first) {
  for (bool polls = true; !fault; polls = false) {
    unsigned counts[kStates] = {};
    for (unsigned i = first; i < first + 32 && !fault; ++i) {
      if (threads[i].state == kReady) ++progress;
      if (threads[i].state == kReady || (polls && threads[i].state == kPolling)) resume(i);
      ++counts[threads[i].state];
    }
    if (counts[kInWarpOperation] < 32) return;
    for (unsigned i = first; i < first + 32; ++i) threads[i].state = kReady;
  }
}

static void run_block() {
  std::span block(threads, blockDim.x);
  memset(smem, 0xFF, smem_bytes);
  for (Thread &thread : block) {
    thread.state = kReady, thread.operations = 0;
    thread.groups.assign(1, {}), thread.products.assign(1, {});
  }
  while (!fault) {
    unsigned long before = progress;
    for (unsigned i = 0; i < blockDim.x; i += 32) run_warp(blockIdx.x % 2 ? blockDim.x - 32 - i : i);
    unsigned counts[kStates] = {};
    for (Thread &thread : block) ++counts[thread.state];
    if (counts[kDone] == blockDim.x) return;
    if (counts[kDone] + counts[kAtBarrier] == blockDim.x) {
      for (Thread &thread : block) thread.state = thread.state == kDone ? kDone : kReady;
    } else if (progress == before && !fault) {
      fault = "its threads wait for each other";
    }
  }
}

}  // namespace emulator

// Returns null, or what the kernel did that a GPU does not allow.
extern "C" const char *emulate(void (*kernel)(const void *), const void *parameters, unsigned blocks,
                               unsigned planes, unsigned threads, unsigned smem_bytes) {
  emulator::kernel = kernel, emulator::parameters = parameters, emulator::smem_bytes = smem_bytes;
  emulator::fault = nullptr;
  gridDim = {blocks, planes}, blockDim = {threads, 1};
  for (unsigned i = 0; i < threads; ++i) emulator::create(i);
  for (blockIdx.y = 0; blockIdx.y < planes; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < blocks && !emulator::fault; ++blockIdx.x) emulator::run_block();
  }
  return emulator::fault;
}
