// Takes the place of csrc/core/runtime.cu. Each thread of a block is a fiber that runs until it has to wait for
// others. Successive blocks take their threads in opposite orders, so a missing barrier gives a wrong result.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "core/launch.cuh"

extern "C" {
int cuda_host_launches = 0;
}

namespace cuda_host {
namespace {

constexpr unsigned kMaxThreads = 1024, kWarp = 32;
constexpr size_t kStackBytes = 128 << 10;

struct Fiber {
  void* resume[5];  // for __builtin_setjmp, which is far quicker than swapcontext
  bool created, finished;
};

struct Barrier {
  unsigned members, arrived, round;
};

struct Warp {
  Barrier barrier;
  Words words[2][kWarp];  // by the round's parity: a lane may be one shuffle ahead of another
};

Fiber scheduler, fibers[kMaxThreads];
Barrier block;
Warp warps[kMaxThreads / kWarp];
const std::function<void()>* kernel;
bool progress;

void fail(const char* message) {
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, message);
  std::abort();
}

// The sanitizer would take these jumps for exceptions, and forget what it knows about the stacks.
__attribute__((noipa, no_sanitize_address)) void jump(Fiber& to) { __builtin_longjmp(to.resume, 1); }

void yield();

void run_threads() {
  for (;;) {
    (*kernel)();
    fibers[threadIdx.x].finished = progress = true;
    --block.members;  // as on the GPU, __syncthreads does not wait for a thread that has returned
    yield();
  }
}

__attribute__((noipa, no_sanitize_address)) void switch_to(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.resume)) return;
  if (&to == &scheduler || to.created) return jump(to);
  to.created = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = std::malloc(kStackBytes), .ss_size = kStackBytes};
  makecontext(&context, run_threads, 0);
  setcontext(&context);
}

void yield() { switch_to(fibers[threadIdx.x], scheduler); }

void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.arrived;
  do {
    yield();
    if (barrier.round == round && barrier.arrived == barrier.members) barrier = {barrier.members, 0, round + 1};
  } while (barrier.round == round);
  progress = true;
}

void run_block(unsigned threads, bool backward) {
  block = {threads};
  for (unsigned i = 0; i < threads; ++i) {
    fibers[i].finished = false;
    warps[i / kWarp].barrier = {kWarp};
  }
  for (int idle_rounds = 0; block.members > 0; idle_rounds = progress ? 0 : idle_rounds + 1) {
    if (idle_rounds > 1) fail("threads wait for others that never reach the same barrier or shuffle");
    progress = false;
    for (unsigned first = 0; first < threads; first += kWarp) {
      // A warp runs as far ahead of the others as it can.
      const bool before = progress;
      bool moved = false;
      for (int idle_turns = 0; idle_turns < 2; idle_turns = progress ? 0 : idle_turns + 1) {
        progress = false;
        for (unsigned i = first; i < std::min(first + kWarp, threads); ++i) {
          threadIdx = dim3(backward ? threads - 1 - i : i, 0, 0);
          if (!fibers[threadIdx.x].finished) switch_to(scheduler, fibers[threadIdx.x]);
        }
        moved |= progress;
      }
      progress = before || moved;
    }
  }
}

}  // namespace

const Words* exchange(unsigned mask, const Words& own) {
  if (mask != 0xffffffff) fail("only shuffles of whole warps are emulated");
  Warp& warp = warps[threadIdx.x / kWarp];
  Words* words = warp.words[warp.barrier.round % 2];
  words[threadIdx.x % kWarp] = own;
  wait(warp.barrier);
  return words;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const dim3 grid = config.gridDim, threads = config.blockDim;
  if (config.dynamicSmemBytes > gazeops::cuda::kSharedBytes) return cudaErrorInvalidConfiguration;
  if (grid.x == 0 || threads.x == 0 || threads.x > kMaxThreads) return cudaErrorInvalidConfiguration;
  ++cuda_host_launches;
  kernel = &thread;
  gridDim = grid;
  blockDim = threads;
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx = dim3(i, 0, 0);
    std::vector<char> memory(config.dynamicSmemBytes, -1);  // NaN in every dtype
    shared_memory = memory.data();
    run_block(threads.x, i % 2);
  }
  return cudaSuccess;
}

}  // namespace cuda_host

void __syncthreads() { cuda_host::wait(cuda_host::block); }

namespace gazeops::cuda {

// Few, so that the tests' small tensors are tiled as large ones are on a GPU.
int multiprocessors(const Tensor&) { return 1; }

void allow_early_start(cudaLaunchConfig_t&) {}

void on_stream_of(const Tensor&, const std::function<cudaError_t(cudaStream_t)>& enqueue) {
  STD_TORCH_CHECK(enqueue(nullptr) == cudaSuccess, "CUDA would refuse this grid");
}

}  // namespace gazeops::cuda
