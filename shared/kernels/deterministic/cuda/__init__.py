"""Triton kernels whose sums have one order, whatever the size of the step."""
