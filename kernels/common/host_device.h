#ifndef ATTNPREP_KERNELS_COMMON_HOST_DEVICE_H_
#define ATTNPREP_KERNELS_COMMON_HOST_DEVICE_H_

// Marks a function that is written once for the CPU and the GPU.
#ifdef __CUDACC__
#define ATTNPREP_HD __host__ __device__ __forceinline__
#else
#define ATTNPREP_HD inline
#endif

#endif  // ATTNPREP_KERNELS_COMMON_HOST_DEVICE_H_
