"""Triton twins of the modules in `plain`, with the same functions."""
