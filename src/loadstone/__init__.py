"""Loadstone runs and serves language models."""
