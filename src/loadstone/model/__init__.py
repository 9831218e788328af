"""A model as data, the audit of that data against a checkpoint, and the one forward pass."""
