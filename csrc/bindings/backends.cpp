#include "bindings/backends.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace torchnorm {
namespace {

std::atomic<const Backend*> backends[2];
std::map<int, std::string> obstacles[2];  // by device
std::atomic<bool> beside_collectives{false};
std::atomic<Strategy> chosen_strategy{Strategy::kDefault};
std::atomic<Survey*> open_survey{nullptr};

void run_in_parallel(int64_t count, const std::function<void(int64_t)>& task) {
  if (count == 1) return task(0);
  torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(i);
  });
}

torch::stable::Tensor new_workspace(int64_t bytes, bool cuda, int device) {
  const int64_t stride = 1;
  const int32_t type = cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), type, device,
                               &handle)) {
    throw OutOfMemory("CUDA out of memory: torchnorm needs a workspace of " +
                      std::to_string(bytes) + " bytes");
  }
  return torch::stable::Tensor(handle);
}

template <class Pass>
void run_on(void (*entry)(const Pass&, const Host&), const Pass& pass, bool cuda, int device,
            bool benchmark) {
  Host host = make_host(cuda ? device : 0, benchmark);
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (cuda) guard.emplace(device);
  // torch's allocator keeps freed memory for the stream that it was taken on.
  std::vector<torch::stable::Tensor> workspaces;
  const auto allocate = [&](int64_t bytes) {
    return workspaces.emplace_back(new_workspace(bytes, cuda, host.device)).data_ptr();
  };
  host.allocate = std::ref(allocate);
  entry(pass, host);
}

}  // namespace

void load_backend(bool cuda, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "torchnorm_backend") : nullptr;
  STD_TORCH_CHECK(entry, "torchnorm: cannot load its kernels: ", dlerror());
  backends[cuda] = reinterpret_cast<decltype(&torchnorm_backend)>(entry)();
  obstacles[cuda].clear();
}

const Backend& backend_for(bool cuda) {
  const Backend* backend = backends[cuda];
  STD_TORCH_CHECK(backend, "torchnorm: no ", cuda ? "CUDA" : "CPU",
                  " kernels are loaded; see `python -m torchnorm`");
  return *backend;
}

const std::string& obstacle(bool cuda, int device) {
  const auto probe = backend_for(cuda).probe;
  const auto [entry, is_new] = obstacles[cuda].try_emplace(device);
  if (is_new && probe) entry->second = probe(device);
  return entry->second;
}

bool can_run(bool cuda, int device) { return backends[cuda] && obstacle(cuda, device).empty(); }

Strategy exchange_strategy(Strategy strategy) { return chosen_strategy.exchange(strategy); }

void expect_collectives() { beside_collectives = true; }

Survey survey(const std::function<void()>& work) {
  Survey timings;
  open_survey = &timings;
  const std::shared_ptr<void> close(nullptr, [](void*) { open_survey = nullptr; });
  work();
  return timings;
}

Host make_host(int device, bool benchmark) {
  Strategy strategy = chosen_strategy;
  if (strategy == Strategy::kDefault && !beside_collectives) strategy = Strategy::kAny;
  return {device,     static_cast<int>(torch::stable::get_num_threads()),
          strategy,   run_in_parallel,
          nullptr,    benchmark,
          open_survey};
}

void run(const Forward& pass, bool cuda, int device, bool benchmark) {
  run_on(backend_for(cuda).forward, pass, cuda, device, benchmark);
}

void run(const Backward& pass, bool cuda, int device, bool benchmark) {
  run_on(backend_for(cuda).backward, pass, cuda, device, benchmark);
}

}  // namespace torchnorm
