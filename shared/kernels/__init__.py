"""The operations that models are made of: one protocol, a reference in plain torch, and Triton kernels."""
