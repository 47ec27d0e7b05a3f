// Why the kernels cannot take a request as it is. Nothing has changed when one is refused.
#pragma once

namespace torchnorm {

enum class Reason { kType, kDevice, kDtype, kShape, kLayout, kValue, kFreed };

// Indexed by Reason. Each follows the name of an argument.
inline constexpr const char* kReasonTexts[] = {"is not an ordinary dense tensor",
                                               "is on a device that cannot be used",
                                               "has the wrong dtype",
                                               "has the wrong shape",
                                               "has strides that cannot be used",
                                               "has a value that cannot be used",
                                               "has had its storage freed"};

// Python sees it as _C.Refusal, with the same two attributes.
struct Refusal {
  Reason reason;
  const char* argument;
};

inline void require(bool condition, Reason reason, const char* argument) {
  if (!condition) throw Refusal{reason, argument};
}

}  // namespace torchnorm
