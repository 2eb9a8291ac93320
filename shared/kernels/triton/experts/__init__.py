"""A mixture of experts in Triton. `layer` runs it, over a module for each format of weights."""
