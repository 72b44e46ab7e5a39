"""What the target device and its build left behind."""
