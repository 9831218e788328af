"""What a command line gave, and all that is wrong with it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from loadstone.cli.command import Command, Flag, Verdict
from loadstone.errors import SettingsError


class Line:
    def __init__(self, command: Command) -> None:
        self.command = command
        self.given: dict[str, Any] = {}
        self.origins: dict[str, tuple[Flag, str]] = {}
        """For each key, its flag, and the name or variable by which that was given."""
        self.environment: Mapping[str, str] = {}
        self.faults: list[str] = []
        self.is_whole = True
        """False once an unknown flag may have taken an operand for its value, or a faulty file may have held one."""
        self._idle: dict[str, list[str]] = defaultdict(list)
        self._remarks: list[str] = []

    def source(self, key: str) -> str | None:
        return self.origins[key][1] if key in self.origins else None

    def overlay(self, other: "Line") -> None:
        self.given |= other.given
        self.origins |= other.origins
        self.faults += other.faults
        self.is_whole &= other.is_whole

    def judge(self) -> None:
        """Take out the flags that set nothing. Only a flag's last value counts."""
        for key, (flag, source) in self.origins.items():
            if (verdict := flag.verdict) is None or key not in self.given:
                continue
            value = self.given.pop(key)
            if verdict.fix is None:
                self.without_effect(source, verdict.reason)
            elif value is not False and value not in verdict.harmless:
                self.refuse(source, verdict)

    def reject(self, faults: str) -> None:
        """Each line begins with a setting's name, which the user may never have seen."""
        for fault in faults.splitlines():
            source = self.source(fault.partition(" ")[0])
            self.faults.append(f"{source}: {fault}" if source else fault)

    def without_effect(self, source: str | None, reason: str) -> None:
        self._idle[reason].append(str(source))

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def refuse(self, source: str | None, verdict: Verdict) -> None:
        unless = f" unless it is {' or '.join(verdict.harmless)}" if verdict.harmless else ""
        self.faults.append(f"{source} is refused{unless}: {verdict.reason}. {verdict.fix}")

    @property
    def notes(self) -> list[str]:
        """They hold no values, which may be secret."""
        idle = (
            f"{', '.join(sources)} {'has' if len(sources) == 1 else 'have'} no effect: {reason}."
            for reason, sources in self._idle.items()
        )
        return [*idle, *self._remarks]

    def require_no_faults(self) -> None:
        if self.faults:
            heading = [f"{len(self.faults)} problems"] if len(self.faults) > 1 else []
            raise SettingsError(f"loadstone {self.command.name}: " + "\n  ".join([*heading, *self.faults]))
