"""The model and samples that `int8doctor demo` runs on."""
