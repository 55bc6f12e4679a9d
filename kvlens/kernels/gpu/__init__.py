"""Triton kernels for CUDA devices. Come in through `checked`, which imports Triton only when it is needed."""
