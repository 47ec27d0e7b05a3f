#include "cpu/instances.h"

namespace torchnorm::cpu {

template struct Kernels<double, Forward>;
template struct Kernels<double, Backward>;

}  // namespace torchnorm::cpu
