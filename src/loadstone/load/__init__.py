"""Puts load on any OpenAI-style server, and measures its answers."""
