#include "cpu/instances.h"

namespace torchnorm::cpu {

template struct Kernels<Float16, Forward>;
template struct Kernels<Float16, Backward>;

}  // namespace torchnorm::cpu
