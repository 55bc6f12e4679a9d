"""Numeric kernels. They know tensors, and nothing of transformers."""
