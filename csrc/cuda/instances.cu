// The kernels for the element type TN_ELEMENT. One compilation per type builds in parallel, and the
// driver loads only the types that a program uses.
#include "cuda/kernels.h"

namespace torchnorm::cuda {

template <class T, class Pass>
Kernel<Pass> kernel_for([[maybe_unused]] bool aligned, [[maybe_unused]] bool extended) {
  if constexpr (kHasAlignedKernels<T>) {
    if (aligned) return tile_kernel<T, Aligned<Pass>, Pass>;
  }
  if constexpr (std::is_same_v<T, float>) {
    return tile_kernel<T, Ragged, Pass>;
  } else {
    return extended ? tile_kernel<T, RaggedExtended, Pass> : tile_kernel<T, RaggedUnextended, Pass>;
  }
}

template Kernel<Forward> kernel_for<TN_ELEMENT, Forward>(bool, bool);
template Kernel<Backward> kernel_for<TN_ELEMENT, Backward>(bool, bool);

}  // namespace torchnorm::cuda
