"""Builds what the sessions of a runtime share, and connects each session to it."""
