/* What the kernels and their launch plan agree on. */
#ifndef XPD_KERNELS_CUDA_LAUNCH_H
#define XPD_KERNELS_CUDA_LAUNCH_H

/* This leaves each thread 80 registers. With 1,024 threads and 64, the sums spill. */
#define XPD_CUDA_THREADS 768

#endif
