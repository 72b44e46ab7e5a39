"""What each output is for, and how a quantized one is scored."""
