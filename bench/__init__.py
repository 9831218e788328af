"""Loadstone beside other engines. docs/performance.md and docs/gpu.md have the commands, the method and the figures."""
