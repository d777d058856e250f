/* The calls of the CUDA driver that failing_gpu.c leaves out. */
#include "base/cuda_api.h"

#define NOT_SUPPORTED 801
#define REFUSE(name, symbol, parameters)                                                           \
    __attribute__((weak)) int symbol(void)                                                         \
    {                                                                                              \
        return NOT_SUPPORTED;                                                                      \
    }
XPD_CUDA_CALLS(REFUSE)
