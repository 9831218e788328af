"""Every operation in plain torch. These run on any device, and define what the Triton kernels must give."""
