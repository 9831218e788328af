"""Which worker of a formation is lost, if any."""

from collections import Counter
from collections.abc import Sequence

from loadstone.checkpoint import printable
from loadstone.cluster.driver.remote import Remote
from loadstone.cluster.wire.pulse import Patience


class Inquiry:
    """Complaints wait a little, since the peers of a dead worker notice it as soon as the driver does."""

    def __init__(self, remotes: Sequence[Remote], patience: Patience) -> None:
        self._remotes, self._patience = remotes, patience
        self._complaints: set[tuple[Remote, Remote]] = set()
        self._beats, self._detail = 0, ""

    def hear(self, by: Remote, about: int, detail: str) -> None:
        self._detail = self._detail or detail
        self._complaints.add((by, self._remotes[about]))

    def beat(self) -> None:
        self._beats += bool(self._complaints)

    def verdict(self) -> tuple[Remote, str] | None:
        """The worker, and what became of it."""
        for remote in self._remotes:
            if remote.fault:
                return remote, remote.fault
        if self._beats <= self._patience.beats // 4:
            return None
        if (quietest := max(self._remotes, key=lambda it: it.silent_beats)).silent_beats > self._patience.beats // 2:
            return quietest, "has stopped answering: it is frozen or cut off"
        pairs = {frozenset(pair) for pair in self._complaints}
        broken = Counter(remote for pair in pairs for remote in pair)
        # Both ends of one broken link are alike, but the server's own node is the harder to do without.
        blamed = max(broken, key=lambda it: (broken[it], not it.post.node.is_local, self._remotes.index(it)))
        names = sorted({other.name for pair in pairs if blamed in pair for other in pair - {blamed}})
        detail = f" ({printable(' '.join(self._detail.split()), 500)})" if self._detail else ""
        return blamed, f"is cut off from {'node ' + ', '.join(names) if names else 'the server'}{detail}"
