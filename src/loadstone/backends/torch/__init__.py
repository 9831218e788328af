"""The back end that runs on GPUs, and on any other device of torch's. Only its own modules import torch."""
