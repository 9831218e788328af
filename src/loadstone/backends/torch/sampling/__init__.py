"""Sampling on the device, for all rows of a step at once."""

from loadstone.backends.torch.sampling.sampler import DeviceSampler, Sampled, working_bytes

__all__ = ["DeviceSampler", "Sampled", "working_bytes"]
