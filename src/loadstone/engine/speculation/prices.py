"""What a guess costs under one load, from the times of the steps themselves."""

from collections import deque
from collections.abc import Iterable

_CHEAPEST, _DEAREST = 0.02, 0.85
_HIGHEST_BAR = 0.9
_FADING = 0.95
_PLAIN_STEPS = 8
# Chances are estimates, and those that just pass the bar are mostly too high. So it rises while guesses are losing.
_MARGIN, _CAUTION = 0.03, 4


class Estimate:
    """The median of the latest measurements, so that a stall does not move it."""

    def __init__(self, prior: float, weight: int = 2) -> None:
        self._latest = deque([prior] * weight, maxlen=15)
        self._median: float | None = prior
        self.count = 0

    @property
    def value(self) -> float:
        if self._median is None:
            self._median = sorted(self._latest)[(len(self._latest) - 1) // 2]
        return self._median

    def add(self, measured: float) -> None:
        self._latest.append(measured)
        self._median, self.count = None, self.count + 1


def usual_seconds(rows: int) -> float:
    """In steps of one row. Until there are measurements, reading the weights is taken to cost as much as six rows."""
    return (rows + 6) / 7


class Prices:
    """The unit is a token of plain decoding. A guessed row is cheap while a step mostly waits for memory."""

    def __init__(self, sequences: int) -> None:
        self._row = Estimate(sequences * (usual_seconds(sequences + 1) / usual_seconds(sequences) - 1), weight=4)
        self._token = Estimate(0.0, weight=0)
        self.pause = Estimate(0.0, weight=0)
        """The seconds between a step's answers and the next step, for which a device is idle unless it runs ahead."""
        self._last = 0, 0, 0.0
        self._gained = self._spent = 4.0 * sequences
        self._plain_tokens = 0
        """Those of the latest steps without guesses, which are counted in only now and then."""
        self._settle()

    @property
    def token_seconds(self) -> float:
        """0 until a step has been timed."""
        return self._token.value

    def is_worth_a_pause(self, chances: Iterable[float], most: int) -> bool:
        """Whether guesses of up to `most` tokens, each as likely as the first, gain more than running ahead would."""
        gain = 0.0
        for chance in chances:
            for count in range(1, most + 1):
                if (margin := chance**count - self.bar) <= 0:
                    break
                gain += margin
        return gain > 0 and gain * self.token_seconds >= self.pause.value

    def note(self, sequences: int, guessed: int, kept: int, seconds: float, draft_seconds: float) -> None:
        """Of a step that only decodes. Two in a row have the same contexts, so they differ by their guesses alone."""
        last, self._last = self._last, (sequences, guessed, seconds)
        if not (guessed or last[1] or draft_seconds) and self._plain_tokens < _PLAIN_STEPS * sequences and last[0]:
            self._plain_tokens += sequences
            return
        if last[0] == sequences and last[1] != guessed:
            (_, few, quick), (_, many, slow) = sorted((last, self._last))
            if 4 * (many - few) >= sequences + few:  # Or the difference is lost in the noise.
                spread = quick * many - slow * few
                self._row.add(sequences * (slow - quick) / spread if spread > 0 else 1)
        units, plain, self._plain_tokens = sequences + self.row * guessed, self._plain_tokens, 0
        self._token.add(seconds / units)
        fading = _FADING ** (1 + plain / sequences)
        self._gained = self._gained * fading + plain + sequences + kept
        self._spent = self._spent * fading + plain + units + (draft_seconds and draft_seconds / self.token_seconds)
        self._settle()

    def _settle(self) -> None:
        self.row = min(max(self._row.value, _CHEAPEST), _DEAREST)
        self.speedup = max(self._gained / self._spent, 1)
        """The tokens that a unit of time has been giving."""
        loss = max(1 - self._gained / self._spent, 0)
        self.bar = min(self.row * self.speedup + _MARGIN + _CAUTION * loss, _HIGHEST_BAR)
        """The chance above which a guess pays. Sure ones always pass, so a price that was too high is corrected."""
