"""One short file per family: settings in, `ModelSpec` out."""

from loadstone.families.describing import Description, describe, settings_problems

__all__ = ["Description", "describe", "settings_problems"]
