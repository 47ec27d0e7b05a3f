#include "cpu/instances.h"

namespace torchnorm::cpu {

template struct Kernels<BFloat16, Forward>;
template struct Kernels<BFloat16, Backward>;

}  // namespace torchnorm::cpu
