"""The Triton kernels. Nothing else in the package imports Triton."""
