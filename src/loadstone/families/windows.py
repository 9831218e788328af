"""Which layers see only a sliding window, and how long it is."""

from collections.abc import Callable

from loadstone.families.config import Config

_KINDS = ("full_attention", "sliding_attention")


def window_size(config: Config) -> int | None:
    """In GGUF, 0 stands for none."""
    absent = config.raw("sliding_window") is None or (config.is_gguf and config.raw("sliding_window") == 0)
    return None if absent else config.size("sliding_window", most=1 << 40)


def layer_windows(config: Config, depth: int, size: int | None, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window. `slides` is the family's rule, for settings that do not list their layers."""
    key, known = ("attention.sliding_window_pattern", (False, True)) if config.is_gguf else ("layer_types", _KINDS)
    if config.is_gguf and type(period := config.raw(key)) is int:
        return [size if all_but_every(period)(index) else None for index in range(depth)]
    if (listed := config.each_layer(key, depth, known)) is None:
        return [size if slides(index) else None for index in range(depth)]
    sliding = [kind == known[1] for kind in listed]
    if any(sliding) and size is None and not config.is_gguf:
        config.invalid("layer_types has sliding_attention layers, but their sliding_window is absent or switched off.")
    return [size if each else None for each in sliding]


def all_but_every(period: int) -> Callable[[int], bool]:
    """The rule in which the last of each `period` layers sees everything. With 0, none does."""
    return lambda index: not period or (index + 1) % period != 0
