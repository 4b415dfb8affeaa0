"""The AVX2 kernels, and the code that builds and calls them."""
