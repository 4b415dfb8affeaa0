"""NVFP4 and block FP8 for the experts of a mixture-of-experts model. These four names are the whole interface."""

from swe2_kernels.api import fake_quantize, fused_moe, quantize
from swe2_kernels.packed import PackedWeight

__all__ = ["PackedWeight", "fake_quantize", "fused_moe", "quantize"]
