"""Weights on a device. Floats are held in its type. Quantised ones stay packed, in one container for all encodings."""

from loadstone.backends.torch.matrices.loading import joinable, load_matrix, matrix_bytes
from loadstone.backends.torch.matrices.matrix import Matrix
from loadstone.backends.torch.matrices.stacks import ExpertStack, load_experts

__all__ = ["ExpertStack", "Matrix", "joinable", "load_experts", "load_matrix", "matrix_bytes"]
