"""The names of what a stage gives: to the next stage, or in the last, to the sampler."""

LOGITS, HIDDEN, ENCODED = "logits", "hidden", "encoded"
