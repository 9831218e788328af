"""Logits and settings in, tokens out."""
