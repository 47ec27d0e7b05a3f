// Runs a launch on the CPU, as unkindly as CUDA allows: threads and blocks go in random order, each
// as far as the barriers let it, shared memory starts as NaN, and an asynchronous copy lands
// only when it is waited for. It proves indexing and barriers, not memory ordering or speed.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/device.h"
#include "cuda/diagnosis.h"
#include "cuda/stopwatch.h"
#include "cuda/tuning.h"

namespace torchnorm::cuda {

// Mirrored by tests/emulator/__init__.py.
struct Settings {
  Device device;
  int driver, toolkit, capability;  // as in Examination
  int built_for;                    // the lowest capability that the build has code for
  int busy;                         // another process has the device to itself
  int seed;
  int refuse;  // clusters and cooperative launches, as under MPS
  int dry;     // launches are counted, but do not run
  int capturing;
  int launches, examinations, waits;
  double clock;  // in microseconds; only stall() and on_launch move it
  void (*on_launch)(const void* kernel, int epilogue, int blocks, int cluster,
                    bool cooperative);  // may be null
};

extern "C" {
__attribute__((visibility("default"))) Settings emulator_settings{};
}

namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr int kPoison = 0xff;
constexpr int kMostIndependentBlocks = 3;  // that run at once

struct Fiber;

struct Barrier {
  std::vector<Fiber*> waiting;
  bool any = false;
};

struct Block {
  int index;
  std::vector<Pack> shared;
  Barrier barrier;
  std::vector<Barrier> warps;
  std::vector<double> exchange;
  int running;
  bool read_by_others = false;  // since the last cluster barrier
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int batch;
};

struct Fiber {
  jmp_buf resume;  // swapcontext would make a system call at every barrier
  bool started = false;
  char* stack;
  Block* block;
  int index;
  bool any;
  std::vector<Copy> copies;
  int batches = 0;  // that have been ended
};

// The blocks that run together: a few, a cluster, or the whole grid.
struct Wave {
  const Launch& launch;
  const std::function<void()>& kernel;
  std::mt19937& random;
  std::deque<Block> blocks{};
  std::deque<Fiber> fibers{};
  std::vector<Fiber*> ready{};
  Barrier barrier{};
  std::multimap<const uint64_t*, Fiber*> watchers{};
  jmp_buf scheduler{};
  Fiber* current = nullptr;
  std::string fault{};
};

Wave* wave;

Fiber& self() { return *wave->current; }

void require(bool condition, const char* fault) {
  if (condition) return;
  wave->fault = fault;
  _longjmp(wave->scheduler, 1);
}

// Until another thread makes this one ready.
void suspend() {
  if (!_setjmp(self().resume)) _longjmp(wave->scheduler, 1);
}

// Lets other threads run, until `count` have come here. Returns whether any of them raised `flag`.
bool meet(Barrier& barrier, size_t count, bool flag = false) {
  Fiber& fiber = self();
  barrier.any |= flag;
  barrier.waiting.push_back(&fiber);
  if (barrier.waiting.size() == count) {
    std::shuffle(barrier.waiting.begin(), barrier.waiting.end(), wave->random);
    for (Fiber* waiter : barrier.waiting) waiter->any = barrier.any;
    wave->ready.insert(wave->ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier = {};
  }
  suspend();
  return fiber.any;
}

void poison(std::vector<Pack>& memory) {
  std::fill(memory.begin(), memory.end(), Pack{{~0u, ~0u, ~0u, ~0u}});
}

void run_thread() {
  wave->kernel();
  require(self().copies.empty(), "a thread ended with copies in flight");
  Block& block = *self().block;
  require(--block.running > 0 || !block.read_by_others,
          "a block ended while its cluster was reading it");
  _longjmp(wave->scheduler, 1);
}

// Returns when the fiber waits or ends.
void run_fiber(Fiber& fiber) {
  wave->current = &fiber;
  if (_setjmp(wave->scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

void run_wave(const Launch& launch, const std::function<void()>& kernel, std::mt19937& random,
              std::span<const int> blocks) {
  static std::vector<std::unique_ptr<char[]>> stacks;
  Wave state{launch, kernel, random};
  wave = &state;
  for (const int number : blocks) {
    Block& block = state.blocks.emplace_back();
    block.index = number;
    block.shared.resize(ceil_div(launch.shared_bytes, kPackBytes));
    poison(block.shared);
    block.warps.resize(ceil_div(launch.threads, kWarp));
    block.exchange.resize(launch.threads);
    block.running = launch.threads;
    for (int index = 0; index < launch.threads; ++index) {
      if (stacks.size() == state.fibers.size()) stacks.emplace_back(new char[kStackBytes]);
      char* stack = stacks[state.fibers.size()].get();
      Fiber& fiber = state.fibers.emplace_back();
      fiber.block = &block;
      fiber.index = index;
      fiber.stack = stack;
      state.ready.push_back(&fiber);
    }
  }
  // Last in, first out: a warp or a block that is let through a barrier runs on ahead of the rest.
  std::shuffle(state.ready.begin(), state.ready.end(), random);
  while (!state.ready.empty() && state.fault.empty()) {
    Fiber& fiber = *state.ready.back();
    state.ready.pop_back();
    run_fiber(fiber);
  }
  const bool stuck =
      std::ranges::any_of(state.blocks, [](const Block& block) { return block.running > 0; });
  if (state.fault.empty() && stuck) state.fault = "deadlock: some threads wait for ever";
  if (!state.fault.empty()) throw std::runtime_error("emulator: " + state.fault);
}

void require_aligned(const void* address, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "misaligned access");
}

void queue_copy(void* shared, const void* global, size_t bytes) {
  const std::vector<Pack>& memory = self().block->shared;
  require(shared >= memory.data() && shared < memory.data() + memory.size(),
          "copy outside shared memory");
  require_aligned(global, bytes);
  memset(shared, kPoison, bytes);
  self().copies.push_back({shared, global, bytes, self().batches});
}

// Fails in the order in which CUDA would, for a build that has only PTX.
Examination load_kernels() {
  using Outcome = Examination::Outcome;
  const Settings& s = emulator_settings;
  const auto found = [&](Outcome outcome, const char* error, int capability) {
    return Examination{outcome, error, s.driver, s.toolkit, capability};
  };
  if (s.driver / 1000 < s.toolkit / 1000)
    return found(Outcome::kOldDriver, "the driver is too old for the runtime", 0);
  if (s.busy) return found(Outcome::kOtherError, "the device is busy", s.capability);
  if (s.capability < s.built_for) return found(Outcome::kNoCode, "no kernel image", s.capability);
  if (s.driver < s.toolkit) return found(Outcome::kOldDriver, "unsupported PTX", s.capability);
  return found(Outcome::kLoaded, "no error", s.capability);
}

}  // namespace

int thread_index() { return self().index; }
int block_threads() { return wave->launch.threads; }
int block_index() { return self().block->index; }
int grid_blocks() { return wave->launch.blocks; }

bool sync_block_any(bool flag) { return meet(self().block->barrier, block_threads(), flag); }

void sync_cluster() {
  require(wave->launch.cluster > 1, "cluster barrier outside a cluster");
  if (wave->barrier.waiting.size() + 1 == wave->fibers.size()) {
    for (Block& block : wave->blocks) block.read_by_others = false;
  }
  meet(wave->barrier, wave->fibers.size());
}

void sync_grid() {
  require(wave->launch.cooperative, "grid barrier without a cooperative launch");
  meet(wave->barrier, wave->fibers.size());
}

double exchange_in_warp(double value, int distance) {
  Block& block = *self().block;
  const int index = thread_index();
  block.exchange[index] = value;
  meet(block.warps[index / kWarp], kWarp);
  const double other = block.exchange[index ^ distance];
  meet(block.warps[index / kWarp], kWarp);
  return other;
}

char* shared_memory() { return reinterpret_cast<char*>(self().block->shared.data()); }

const char* cluster_shared_memory(int rank) {
  require(rank >= 0 && rank < wave->launch.cluster, "no such block in the cluster");
  Block& block = wave->blocks[rank];
  require(block.running > 0, "read the shared memory of a block that has ended");
  block.read_by_others |= &block != self().block;
  return reinterpret_cast<const char*>(block.shared.data());
}

void store_pack(void* global, const Pack& pack) {
  require_aligned(global, sizeof(pack));
  memcpy(global, &pack, sizeof(pack));
}

void start_copy(Pack* shared, const void* global) { queue_copy(shared, global, sizeof(Pack)); }
void start_copy(uint32_t* shared, const uint32_t* global) { queue_copy(shared, global, 4); }
void end_copies() { ++self().batches; }

void wait_for_copies(int pending) {
  std::erase_if(self().copies, [&](const Copy& copy) {
    const bool lands = copy.batch < self().batches - pending;
    if (lands) memcpy(copy.to, copy.from, copy.bytes);
    return lands;
  });
}

void post(uint64_t* global, uint64_t word) {
  *global = word;
  while (auto watcher = wave->watchers.extract(global)) wave->ready.push_back(watcher.mapped());
}

uint64_t wait_for_change(const uint64_t* global, uint64_t from) {
  while (*global == from) {
    wave->watchers.emplace(global, &self());
    suspend();
  }
  return *global;
}

Examination examine_device(int) {
  ++emulator_settings.examinations;
  return load_kernels();
}

Context enter_device(int index) {
  if (const Examination found = load_kernels(); found.outcome != Examination::Outcome::kLoaded)
    throw std::runtime_error("emulator: " + found.error);
  return {index, emulator_settings.device, nullptr};
}

Mark mark(const Context&) { return std::make_shared<double>(emulator_settings.clock); }

double microseconds_between(const Mark& first, const Mark& second) {
  if (emulator_settings.capturing) throw std::runtime_error("emulator: a wait during a capture");
  ++emulator_settings.waits;
  return *static_cast<const double*>(second.get()) - *static_cast<const double*>(first.get());
}

void stall(const Context&, int microseconds) { emulator_settings.clock += microseconds; }
void clear_memory(void*, int64_t, const Context&) {}
bool is_capturing(const Context&) { return emulator_settings.capturing; }

bool emulate(const void* address, int epilogue, const Launch& launch,
             const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Device& device = emulator_settings.device;
  // Registers allow each multiprocessor one block of the largest size.
  const int resident =
      std::min(std::min(kMaxThreads, device.max_threads) / launch.threads,
               device.shared_per_multiprocessor /
                   (launch.shared_bytes + device.shared_reserved + !launch.shared_bytes));
  if (launch.blocks < 1 || launch.threads > device.max_threads ||
      launch.shared_bytes > device.shared_per_block || launch.cluster > device.max_cluster ||
      launch.blocks % launch.cluster != 0 ||
      (launch.cooperative &&
       (!device.cooperative || launch.blocks > resident * device.multiprocessors))) {
    throw std::runtime_error("emulator: the launch exceeds the device's limits");
  }
  if (emulator_settings.refuse && (launch.cooperative || launch.cluster > 1)) return false;
  if (emulator_settings.on_launch)
    emulator_settings.on_launch(address, epilogue, launch.blocks, launch.cluster,
                                launch.cooperative);

  std::mt19937 random(emulator_settings.seed * 7919u + emulator_settings.launches++);
  if (emulator_settings.dry) return true;
  std::vector<int> clusters(launch.blocks / launch.cluster), order;
  std::iota(clusters.begin(), clusters.end(), 0);
  std::shuffle(clusters.begin(), clusters.end(), random);
  for (const int cluster : clusters) {
    for (int rank = 0; rank < launch.cluster; ++rank)
      order.push_back(cluster * launch.cluster + rank);
  }
  for (std::span<const int> left = order; !left.empty();) {
    const size_t together = launch.cooperative ? left.size()
                            : launch.cluster > 1
                                ? launch.cluster
                                : smaller(1 + random() % kMostIndependentBlocks, left.size());
    run_wave(launch, kernel, random, left.first(together));
    left = left.subspan(together);
  }
  return true;
}

}  // namespace torchnorm::cuda
