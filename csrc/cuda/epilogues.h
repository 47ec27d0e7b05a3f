// The epilogues for which a kernel has a loop over the elements.
//
// A kernel holds several, and picks one at run time. Most of its code is outside those loops, and a
// kernel for each epilogue would repeat that.
#pragma once

#include "common/epilogue.h"

namespace torchnorm {

// A thread has too few registers for a smooth activation beside extended coefficients, and no pass
// needs both. So on a GPU, kEvery is for the passes that need those, and kAny for all others.
template <>
inline constexpr uint32_t kSmoothCandidates<Epilogue::kEvery> = 0;
template <>
inline constexpr bool kAddsGradients<Epilogue::kAny> = true;

}  // namespace torchnorm

namespace torchnorm::cuda {

template <Epilogue kFirst, Epilogue... kOthers>
struct Epilogues {
  static constexpr bool has(Epilogue epilogue) {
    return epilogue == kFirst || ((epilogue == kOthers) || ...);
  }

  // Calls f(EpilogueTag) for that epilogue, or for the last one if it is not among these.
  template <class F>
  static TN_KERNEL_INLINE void with(Epilogue epilogue, F&& f) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (epilogue != kFirst) return Epilogues<kOthers...>::with(epilogue, f);
    }
    f(EpilogueTag<kFirst>{});
  }
};

// What one kernel is compiled for. kAligned: there is no mask, and every pack is whole.
template <bool kIsAligned, Epilogue... kEpilogues>
struct Variant {
  static constexpr bool kAligned = kIsAligned;
  static constexpr bool kExtends = (kExtended<kEpilogues> || ...);

  using Applying = Epilogues<kEpilogues...>;
  // The forward statistics depend on the mask alone.
  using Measuring = std::conditional_t<kAligned, Epilogues<Epilogue::kNone>,
                                       Epilogues<Epilogue::kNone, Epilogue::kAny>>;
  template <class Pass>
  using Reducing = std::conditional_t<Pass::kBackward, Applying, Measuring>;
};

template <class Pass>
using Aligned = Variant<true, Epilogue::kNone, Epilogue::kRelu, Epilogue::kAddRelu,
                        Pass::kBackward ? Epilogue::kTwoGradients : Epilogue::kNormAdd,
                        Epilogue::kPrelu, Epilogue::kAny>;

// This serves every pass. Only float32 has the registers for it; the others take the next two.
using Ragged = Variant<false, Epilogue::kNone, Epilogue::kAny, Epilogue::kEvery>;
using RaggedUnextended = Variant<false, Epilogue::kNone, Epilogue::kAny>;
using RaggedExtended = Variant<false, Epilogue::kEvery>;

}  // namespace torchnorm::cuda
