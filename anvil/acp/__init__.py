"""The Agent Client Protocol, version 1, on stdio. It reaches the engine only through the public API."""
