"""Measurements of Anvil. Run each from the checkout, as ``python -m benchmarks.NAME``."""
