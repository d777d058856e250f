/* The calls that mock_cuda.c leaves out: a launch is refused, and the rest do nothing. */
#include "base/cuda_api.h"

#include <string.h>

#define NOT_SUPPORTED 801
#define ANSWER(name, symbol, parameters)                                                           \
    __attribute__((weak)) int symbol(void)                                                         \
    {                                                                                              \
        return strstr(#name, "Launch") ? NOT_SUPPORTED : 0;                                        \
    }
XPD_CUDA_CALLS(ANSWER)
