"""The CPU's kernels: the reference's, with shorter paths for float32 steps of few tokens.

Each matmul of such a step streams its weights through the caches, so the small operations between two matmuls run cold,
and cost more in dispatch than in arithmetic. NumPy's dispatch is several times shorter than torch's.
"""
