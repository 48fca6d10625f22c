"""The embedded model: llama.cpp's server, run as a child process.

``names`` and ``servers`` run in Anvil's process. ``child``, and all that it imports, runs in the child.
"""
