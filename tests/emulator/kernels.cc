/* Built once for each image. Their classes differ, so each has a namespace. */
#include "tests/emulator/device.h"

#include <stdalign.h>
#include <string.h>
#include <type_traits>

namespace IMAGE
{
#include "kernels/cuda/kernels.cu"
}
