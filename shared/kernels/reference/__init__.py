"""The kernels in plain torch. They serve the CPU, and define what the Triton kernels must compute."""
