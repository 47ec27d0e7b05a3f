// The kernels for the element type TN_ELEMENT. One compilation per type builds in parallel, and the
// driver loads only the types that a program uses.
#include "cuda/kernels.h"

namespace torchnorm::cuda {

template <class T, class Pass>
Kernel<Pass> kernel_for(const Pass& pass, [[maybe_unused]] bool aligned) {
  // A GPU's float64 is for checking gradients more than for speed, so it is compiled once.
  if constexpr (std::is_same_v<T, double>) {
    return tile_kernel<T, Epilogue::kAny, false, Pass>;
  } else {
    if (!has_epilogue(pass)) {
      return aligned ? tile_kernel<T, Epilogue::kNone, true, Pass>
                     : tile_kernel<T, Epilogue::kNone, false, Pass>;
    }
    if (!aligned) return tile_kernel<T, Epilogue::kAny, false, Pass>;
    if (pass.activation.curve != Curve::kRelu) return tile_kernel<T, Epilogue::kAny, true, Pass>;
    return pass.has_residual() ? tile_kernel<T, Epilogue::kAddRelu, true, Pass>
                               : tile_kernel<T, Epilogue::kRelu, true, Pass>;
  }
}

template Kernel<Forward> kernel_for<TN_ELEMENT>(const Forward&, bool);
template Kernel<Backward> kernel_for<TN_ELEMENT>(const Backward&, bool);

}  // namespace torchnorm::cuda
