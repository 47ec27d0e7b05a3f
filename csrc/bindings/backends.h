// Which backend serves which device, and what torch lends it.
#pragma once

#include <stdexcept>
#include <string>

#include "common/backend.h"

namespace torchnorm {

// For a workspace, before anything has been written.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Makes the library at `path` serve CUDA or CPU tensors from now on.
void load_backend(bool cuda, const std::string& path);

// Throws if none is loaded.
const Backend& backend_for(bool cuda);

// Why the loaded kernels cannot run on a device, and the remedy; empty if they can. A device is
// probed once. The caller holds Python's lock.
const std::string& obstacle(bool cuda, int device);

// Whether kernels are loaded for the device, and nothing stands in their way.
bool can_run(bool cuda, int device);

// For all threads, since backward passes run on autograd's own. Returns the previous one.
Strategy exchange_strategy(Strategy strategy);

// From now on the default is without a cooperative grid. That needs the whole device, so it would
// wait for NCCL's kernels, which may be waiting for it.
void expect_collectives();

// Times every plan of each pass that `work` runs, on any thread. It must run one at a time.
Survey survey(const std::function<void()>& work);

// A Host that cannot allocate.
Host make_host(int device, bool benchmark = false);

// On the CPU, or on that CUDA device. `benchmark` is as in Host.
void run(const Forward& pass, bool cuda, int device, bool benchmark);
void run(const Backward& pass, bool cuda, int device, bool benchmark);

}  // namespace torchnorm
