#include "cpu/instances.h"

namespace torchnorm::cpu {

template struct Kernels<float, Forward>;
template struct Kernels<float, Backward>;

}  // namespace torchnorm::cpu
