#include "tests/emulator/device.h"

#include "kernels/cuda/kernels.cu"
