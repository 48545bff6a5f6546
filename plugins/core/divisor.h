#pragma once

#include <cutlass/fast_math.h>

#include "core/tensor.h"

namespace dk {

// Division by multiplication, for kernels. Zero is taken as one: it only arises where nothing is divided.
inline cutlass::FastDivmod divisor(int value) { return cutlass::FastDivmod(value > 0 ? value : 1); }

}  // namespace dk
