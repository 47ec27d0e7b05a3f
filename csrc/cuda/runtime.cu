// The calls into the CUDA runtime. Only those of stopwatch.h wait for the device, or are forbidden
// while a graph is being captured.
#include <future>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cuda/device.h"
#include "cuda/diagnosis.h"
#include "cuda/memo.h"
#include "cuda/stopwatch.h"

// From torch's stable ABI. Only a CUDA build of torch defines it, so it is bound at run time.
extern "C" __attribute__((visibility("default"))) int32_t
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace torchnorm::cuda {
namespace {

constexpr int kPortableCluster = 8;
constexpr int kSharedWithoutAsking = 48 << 10;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("torchnorm: CUDA error: ") + cudaGetErrorString(status));
}

__global__ void probe_kernel() {}

__global__ void stall_kernel(int64_t cycles) {
  for (const int64_t start = clock64(); clock64() - start < cycles;) {
  }
}

cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }
cudaEvent_t event_of(const Mark& mark) { return static_cast<cudaEvent_t>(mark.get()); }

Device query_device(int index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, index));
    return value;
  };
  // Code for an older architecture runs on a device with clusters, but cannot use them.
  cudaFuncAttributes probe;
  check(cudaFuncGetAttributes(&probe, probe_kernel));
  const bool clusters = probe.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch);
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxThreadsPerBlock),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrReservedSharedMemoryPerBlock),
          clusters ? kPortableCluster : 1,
          attribute(cudaDevAttrCooperativeLaunch) != 0};
}

// Always to the device's limit, so that one thread cannot lower it under another's launch.
void allow_all_shared_memory(const void* kernel, const Context& context) {
  static Memo<std::pair<const void*, int>, bool> allowed;
  allowed.get({kernel, context.index}, [&] {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               context.device.shared_per_block));
    return true;
  });
}

// How many blocks of a cooperative launch, or of a launch in clusters, can run at once.
int64_t capacity(const void* kernel, const Launch& launch, const Context& context,
                 const cudaLaunchConfig_t& config) {
  // The driver takes as long to answer as to launch.
  static Memo<std::tuple<const void*, int, int, int, int>, int64_t> answers;
  const auto ask = [&]() -> int64_t {
    int count = 0;
    if (launch.cooperative) {
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, launch.threads,
                                                          launch.shared_bytes));
      return int64_t{count} * context.device.multiprocessors;
    }
    if (cudaOccupancyMaxActiveClusters(&count, kernel, &config) != cudaSuccess) cudaGetLastError();
    return int64_t{count} * launch.cluster;
  };
  return answers.get({kernel, context.index, launch.threads, launch.shared_bytes, launch.cluster},
                     ask);
}

Examination::Outcome outcome_of(cudaError_t status) {
  switch (status) {
    case cudaSuccess:
      return Examination::Outcome::kLoaded;
    case cudaErrorInsufficientDriver:  // for the runtime that is linked in
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return Examination::Outcome::kOldDriver;
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return Examination::Outcome::kNoCode;
    default:
      return Examination::Outcome::kOtherError;
  }
}

Examination load_probe_kernel(int index) {
  Examination found{.toolkit = CUDART_VERSION};
  cudaDriverGetVersion(&found.driver);
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index);
  found.capability = 10 * major + minor;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(index);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  found.outcome = outcome_of(status);
  found.error = cudaGetErrorString(status);
  return found;
}

}  // namespace

Examination examine_device(int index) {
  // The current device and the last error belong to a thread, so they end with this one.
  return std::async(std::launch::async, load_probe_kernel, index).get();
}

Context enter_device(int index) {
  // Setting the device would replace a context that the caller has made current. A new thread has
  // none and reports device 0, whose primary context the runtime binds when it first needs one.
  int current;
  check(cudaGetDevice(&current));
  if (current != index) check(cudaSetDevice(index));
  void* stream;
  if (aoti_torch_get_current_cuda_stream(index, &stream) != 0) {
    throw std::runtime_error("torchnorm: torch has no stream for CUDA device " +
                             std::to_string(index));
  }
  static Memo<int, Device> devices;
  return {index, devices.get(index, [&] { return query_device(index); }), stream};
}

bool launch_kernel(const void* kernel, const Launch& launch, const Context& context,
                   void** arguments) {
  if (launch.blocks > INT32_MAX)
    throw std::runtime_error("torchnorm: the input needs more blocks than CUDA can launch");
  if (launch.shared_bytes > kSharedWithoutAsking) allow_all_shared_memory(kernel, context);

  cudaLaunchAttribute attribute{};
  if (launch.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  }
  const bool together = launch.cooperative || launch.cluster > 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.blocks);
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = stream_of(context);
  config.attrs = &attribute;
  config.numAttrs = together ? 1 : 0;

  // Asking first keeps a refusal from spoiling a graph capture. MPS may still refuse afterwards.
  const int64_t needed = launch.cooperative ? launch.blocks : launch.cluster;
  if (together && capacity(kernel, launch, context, config) < needed) return false;
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize) {
    cudaGetLastError();
    return false;
  }
  check(status);
  return true;
}

Mark mark(const Context& context) {
  cudaEvent_t event;
  check(cudaEventCreate(&event));
  const Mark owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream_of(context)));
  return owner;
}

double microseconds_between(const Mark& first, const Mark& second) {
  float milliseconds;
  check(cudaEventSynchronize(event_of(second)));
  check(cudaEventElapsedTime(&milliseconds, event_of(first), event_of(second)));
  return 1e3 * milliseconds;
}

void stall(const Context& context, int microseconds) {
  constexpr int64_t kCyclesPerMicrosecond = 2000;
  launch(stall_kernel, {1, 1}, context, microseconds * kCyclesPerMicrosecond);
}

void clear_memory(void* memory, int64_t bytes, const Context& context) {
  check(cudaMemsetAsync(memory, 0, bytes, stream_of(context)));
}

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream_of(context), &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace torchnorm::cuda
