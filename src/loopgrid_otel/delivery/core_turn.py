"""Keeps other writes away while Core may still be at work on one that got no answer.

Two writes that overlap break a Core workspace for good, unless they have the same idempotency
key: then Core stores only one. The sender's lock covers requests that are being waited for. For
one that timed out, broke off, or outlived its process, its run is noted here. That run is
repeated first, and once Core has answered the repeat, the original can no longer be stored.
"""

import time
from typing import NamedTuple

import orjson

from loopgrid_otel.delivery.pause import Pause
from loopgrid_otel.ledger.store import WRITING_MARK, Ledger

PAUSE_AFTER_KILL_S = 10.0
"""Counted from when the death is noticed."""
LONGEST_DOUBT_S = 600.0
"""How long other runs wait for a repeat that Core refuses, or that is another sender's to make."""
_LONGEST_WRITE_S = 70.0
_RENEW_S = 5.0


class Doubt(NamedTuple):
    """A run with a write that Core may be at work on. Times are those of its unanswered tries."""

    destination: str
    lane: str
    first_try: float
    last_try: float
    is_awaited: bool


class Turn:
    """Use it only while holding the workspace's lock, and begin with `wait_s`."""

    def __init__(self, ledger: Ledger, workspace: str, destination: str) -> None:
        self.doubt: Doubt | None = None
        """From before this turn. Clear it once its run has gone through."""
        self._ledger = ledger
        self._mark = WRITING_MARK + workspace
        self._destination = destination
        self._unanswered = Pause(ledger, f"unanswered {workspace}")
        self._noted: Doubt | None = None

    def wait_s(self) -> float:
        packed = self._ledger.mark(self._mark)
        self.doubt = self._noted = found = Doubt(*orjson.loads(packed)) if packed else None
        if not found:
            return 0.0
        if found.is_awaited:  # its sender never came to `end`
            left_s = _LONGEST_WRITE_S - _age_s(found.last_try)
            self._unanswered.set(min(max(left_s, 0), PAUSE_AFTER_KILL_S))
            self.doubt = self._note(found._replace(is_awaited=False))
        return self._unanswered.left()

    def others_wait_s(self) -> float:
        """How much longer the doubt holds up every other run."""
        if not (doubt := self.doubt):
            return 0.0
        # Another address may be another Core, whose outage must not stop us for good.
        since = doubt.last_try if doubt.destination == self._destination else doubt.first_try
        return max(0.0, LONGEST_DOUBT_S - _age_s(since))

    def before_write(self, lane: str) -> None:
        noted, now = self._noted, time.time()
        is_noted = noted and noted.is_awaited and noted.lane == lane
        # Renewing also shows a sender that has lost its lock.
        if not (noted and is_noted and _age_s(noted.last_try) < _RENEW_S):
            first_try = self.doubt.first_try if self.doubt else now
            self._note(Doubt(self._destination, lane, first_try, now, is_awaited=True))

    def end(self, unanswered_s: float) -> None:
        if unanswered_s and self._noted:
            self._unanswered.set(unanswered_s)
            self.doubt = self._noted._replace(last_try=time.time(), is_awaited=False)
        if self.doubt != self._noted:
            self._note(self.doubt)

    def _note(self, doubt: Doubt | None) -> Doubt | None:
        self._ledger.set_mark(self._mark, orjson.dumps(tuple(doubt)) if doubt else None)
        self._noted = doubt
        return doubt


def _age_s(moment: float) -> float:
    return abs(time.time() - moment)  # the clock may have been set back
