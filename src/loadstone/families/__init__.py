"""One short file per family: settings in, `ModelSpec` out."""

from loadstone.families.registry import describe, settings_problems

__all__ = ["describe", "settings_problems"]
