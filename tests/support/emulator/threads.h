// A CUDA grid on one CPU thread. Clusters run one after another, and each of their threads is a fiber.
//
// A warp runs as far as it can, up to a barrier that holds it, before another starts; and alternate
// blocks take their warps in opposite orders. So a missing barrier gives a wrong result.
// The blocks of a cluster take turns in the same way.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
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
static char *smem;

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
  unsigned operations, cluster_arrivals;
  std::deque<std::vector<Copy>> groups;  // the last is not yet committed
  std::deque<std::vector<std::function<void()>>> products;  // of wgmma, likewise
  alignas(16) char stack[32 << 10];
};

constexpr unsigned kMostBlocks = 8;  // in a cluster
static Thread threads[kMostBlocks * 512];
alignas(1024) static char memories[kMostBlocks][256 << 10];
static bool ended[kMostBlocks];
static unsigned first_block, rank, cluster_threads, cluster_arrivals;
static jmp_buf scheduler;
static void (*kernel)(const void *);
static const void *parameters;
static const char *fault;
static unsigned smem_bytes;
static unsigned long progress;

inline void enter_block(unsigned other) {
  rank = other, blockIdx.x = first_block + other, smem = memories[other];
}

inline Thread &thread_at(unsigned index) { return threads[rank * blockDim.x + index]; }
inline Thread &self() { return thread_at(threadIdx.x); }
inline unsigned lane() { return threadIdx.x % 32; }

inline void pause(State state) {
  self().state = state;
  if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

inline void require(bool holds, const char *otherwise) {
  if (!holds) fault = otherwise, pause(kDone);
}

struct Barrier {
  int arrivals, pending, bytes, phase;
  std::vector<std::function<void()>> in_flight;

  void count(int arrived, int more_bytes) {
    ++progress, pending -= arrived, bytes += more_bytes;
    require(pending >= 0, "too many arrivals at a barrier");
    if (!pending && !bytes) phase ^= 1, pending = arrivals;
  }
};
static std::map<unsigned, Barrier> barriers[kMostBlocks];         // by their addresses
static std::map<unsigned, unsigned> named_barriers[kMostBlocks];  // their arrivals so far

// Gives every lane the values of all the lanes of its warp.
template <class T>
const T *exchange(T value) {
  static T values[kMostBlocks][2][1024];
  T *all = values[rank][self().operations++ % 2];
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
      const State &state = thread_at(i).state;
      if (state == kReady) ++progress;
      if (state == kReady || (polls && state == kPolling)) resume(i);
      ++counts[state];
    }
    if (counts[kInWarpOperation] < 32) return;
    for (unsigned i = first; i < first + 32; ++i) thread_at(i).state = kReady;
  }
}

// Runs a block until it has ended, or waits for another block.
static void run_block(unsigned rank) {
  std::span block(threads + rank * blockDim.x, blockDim.x);
  enter_block(rank);
  for (unsigned long before = progress - 1; progress != before && !fault && !ended[rank];) {
    before = progress;
    for (unsigned i = 0; i < blockDim.x; i += 32) run_warp(blockIdx.x % 2 ? blockDim.x - 32 - i : i);
    unsigned counts[kStates] = {};
    for (Thread &thread : block) ++counts[thread.state];
    ended[rank] = counts[kDone] == blockDim.x;
    if (counts[kDone] + counts[kAtBarrier] == blockDim.x) {
      for (Thread &thread : block) thread.state = thread.state == kDone ? kDone : kReady;
      ++progress;
    }
  }
}

static void run_cluster(unsigned blocks) {
  cluster_threads = blocks * blockDim.x, cluster_arrivals = 0;
  for (unsigned rank = 0; rank < blocks; ++rank) {
    memset(memories[rank], 0xFF, smem_bytes);
    ended[rank] = false, barriers[rank].clear(), named_barriers[rank].clear();
  }
  for (Thread &thread : std::span(threads, cluster_threads)) {
    thread.state = kReady, thread.operations = thread.cluster_arrivals = 0;
    thread.groups.assign(1, {}), thread.products.assign(1, {});
  }
  while (!fault && std::count(ended, ended + blocks, false)) {
    unsigned long before = progress;
    for (unsigned i = 0; i < blocks; ++i) run_block(first_block / blocks % 2 ? blocks - 1 - i : i);
    if (progress == before && !fault) fault = "its threads wait for each other";
  }
}

}  // namespace emulator

// Returns null, or what the kernel did that a GPU does not allow.
extern "C" const char *emulate(void (*kernel)(const void *), const void *parameters, unsigned blocks,
                               unsigned planes, unsigned threads, unsigned smem_bytes,
                               unsigned cluster) {
  using emulator::first_block, emulator::fault;
  if (cluster > emulator::kMostBlocks || blocks % cluster) return "its cluster has a bad size";
  emulator::kernel = kernel, emulator::parameters = parameters, emulator::smem_bytes = smem_bytes;
  fault = nullptr;
  gridDim = {blocks, planes}, blockDim = {threads, 1};
  for (unsigned i = 0; i < cluster * threads; ++i) {
    emulator::enter_block(i / threads), emulator::create(i % threads);
  }
  for (blockIdx.y = 0; blockIdx.y < planes; ++blockIdx.y) {
    for (first_block = 0; first_block < blocks && !fault; first_block += cluster) {
      emulator::run_cluster(cluster);
    }
  }
  return fault;
}
