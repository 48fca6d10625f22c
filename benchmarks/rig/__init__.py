"""What the speed and load benchmarks share."""
