"""Models as networks of fused layers. Nothing here knows of quantization."""
