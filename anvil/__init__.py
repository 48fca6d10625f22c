"""Anvil: a coding-agent runtime."""
