/* What the kernels and their launch plan agree on. */
#ifndef XPD_KERNELS_CUDA_LAUNCH_H
#define XPD_KERNELS_CUDA_LAUNCH_H

#define XPD_CUDA_THREADS 1024

#endif
