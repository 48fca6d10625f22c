"""The release number, in a module of its own so that packaging can read it without importing Anvil."""

VERSION = "0.2.0"
