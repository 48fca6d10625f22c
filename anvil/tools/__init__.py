"""The tools that a model can call, one module for each family."""
