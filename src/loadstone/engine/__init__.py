"""Requests, the scheduler, the page and prefix cache, and `LLM`."""
