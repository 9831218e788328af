"""One short file per family: settings in, `ModelSpec` out."""

from loadstone.families.registry import describe, require_known_family

__all__ = ["describe", "require_known_family"]
