"""The text of --help."""

import argparse
import textwrap
from collections import defaultdict
from typing import Any

from loadstone.cli.command import Command, Flag
from loadstone.engine.settings import WITHOUT_EFFECT


def help_text(command: Command, everything: bool) -> str:
    """argparse only lays it out: it would stop reading a line at the first fault."""
    parser = argparse.ArgumentParser(
        prog=f"loadstone {command.name}",
        usage=" ".join(["%(prog)s", *(operand.usage for operand in command.operands), "[flags]"]),
        description=command.description,
        epilog="\n  ".join(["examples:", *command.examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for operand in command.operands:
        parser.add_argument(operand.key, metavar=operand.key.upper(), help=operand.help)
    for title, flags in command.sections.items():
        section = parser.add_argument_group(title)
        for flag in flags:
            names = filter(None, [flag.name, flag.short, *flag.aliases])
            section.add_argument(*names, help=flag.help, **_shape(flag))
    return parser.format_help() + (_unlisted(command) if everything else "")


def _shape(flag: Flag) -> dict[str, Any]:
    if flag.metavar is None:
        return {"action": argparse.BooleanOptionalAction}
    return {"nargs": "+" if flag.many else "?" if flag.bare else None, "metavar": flag.metavar}


def _unlisted(command: Command) -> str:
    groups = defaultdict(list)
    for flag in command.unlisted:
        if command.spellings[flag.name][0] is not flag:
            continue
        if flag.key in WITHOUT_EFFECT:
            groups[f"no effect, as {WITHOUT_EFFECT[flag.key]}"].append(flag.name)
        elif (verdict := flag.verdict) is None:
            groups["also taken"].append(flag.name)
        else:
            heading = f"{'refused' if verdict.fix else 'no effect'}, as {verdict.reason}"
            groups[heading].append(flag.name + (f"(unless={'|'.join(verdict.harmless)})" if verdict.harmless else ""))
    wrapper = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False, break_long_words=False)
    return "".join(f"\n{heading}:\n{wrapper.fill(' '.join(names))}\n" for heading, names in sorted(groups.items()))
