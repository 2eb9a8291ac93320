"""The kernels in Triton. Only CUDA installations have Triton, so import these late."""
