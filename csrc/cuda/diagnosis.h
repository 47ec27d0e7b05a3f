// Why a GPU cannot run the kernels, and what its user can do about that.
#pragma once

#include <string>

namespace torchnorm::cuda {

inline constexpr int kOldestCapability = 75;  // as OLDEST_CAPABILITY in build.py

// What came of loading a kernel on a device.
struct Examination {
  enum class Outcome { kLoaded, kOldDriver, kNoCode, kOtherError };

  Outcome outcome = Outcome::kOtherError;
  std::string error;  // in CUDA's words
  // The CUDA versions of the driver and of the build's nvcc, as 12080 for 12.8. 0: no driver.
  int driver = 0, toolkit = 0;
  int capability = 0;  // as 86 for 8.6. 0: the driver would not say
};

// Leaves the calling thread's device, context and last error as they were.
Examination examine_device(int index);

// Empty if the kernels can run.
inline std::string diagnose(const Examination& found) {
  using Outcome = Examination::Outcome;
  const auto dotted = [](int major, int minor) {
    return std::to_string(major) + "." + std::to_string(minor);
  };
  const auto version = [&](int number) { return dotted(number / 1000, number % 1000 / 10); };
  const auto capability = [&](int number) { return dotted(number / 10, number % 10); };

  if (found.outcome == Outcome::kLoaded) return "";
  // First, because neither another driver nor another build would help.
  if (found.capability > 0 && found.capability < kOldestCapability) {
    return "this GPU has compute capability " + capability(found.capability) +
           ", and the kernels need a GPU of " + capability(kOldestCapability) + " or later";
  }
  if (found.outcome == Outcome::kOldDriver && found.driver > 0) {
    return "the NVIDIA driver supports CUDA " + version(found.driver) +
           ", but the kernels were built with nvcc " + version(found.toolkit) +
           "; update the driver, or reinstall torchnorm with an nvcc no newer than " +
           version(found.driver);
  }
  if (found.outcome == Outcome::kNoCode) {
    return "this build has no code for a GPU of compute capability " +
           capability(found.capability) +
           "; reinstall torchnorm with TORCH_CUDA_ARCH_LIST=" + capability(found.capability);
  }
  return "CUDA could not load the kernels (" + found.error +
         "); check the GPU and its driver with nvidia-smi";
}

}  // namespace torchnorm::cuda
