"""What governance keeps in a ledger: the kill switch, each session's spending, used approvals."""

from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import ClassVar, TypeVar

from loopgrid_otel import process
from loopgrid_otel.evidence.keys import Signer
from loopgrid_otel.ledger.fact import Fact
from loopgrid_otel.ledger.recorder import Recorder
from loopgrid_otel.ledger.store import FROZEN_MARK, Ledger, RunRow
from loopgrid_otel.settings import Location

_SPENT = "spent"

T = TypeVar("T")


class Account:
    """One session's spending, as one governance plugin counts it, in one ledger."""

    def __init__(self, session: str, user: str, app: str, keeper: str) -> None:
        self.keeper = keeper
        self._ids = session, user, repr([app, keeper])
        self._mark = ""

    def mark_in(self, ledger: Ledger) -> str:
        self._mark = self._mark or " ".join([_SPENT, *map(ledger.tag, self._ids)])
        return self._mark


def switch(ledger: Ledger, *, frozen: bool, record: Callable[[Fact], None]) -> None:
    """A freeze holds even if its record fails. No thaw happens without its record."""
    if frozen:
        ledger.set_mark(FROZEN_MARK, b"1")
    record(Fact("agents_frozen" if frozen else "agents_unfrozen"))
    if not frozen:
        ledger.set_mark(FROZEN_MARK, None)


def record_alone(ledger: Ledger, signing_key: Path | Signer | None, fact: Fact) -> None:
    """Store a fact in a chain of its own."""
    Recorder(ledger, signing_key).store([fact], end_chains=True)


def use_once(ledger: Ledger, random_id: str) -> bool:
    """Of all who try, in any process, one gets True."""
    return ledger.add_mark(f"used {ledger.tag(random_id)}", b"")


def spend(ledger: Ledger, account: Account, dollars: Decimal) -> Decimal:
    """Add to an account and return its total. Call it inside a transaction."""
    name = account.mark_in(ledger)
    ledger.database.exclude_others(_SPENT)  # one name for all, so that no two batches deadlock
    total = Decimal((ledger.mark(name) or b"0").decode()) + dollars
    if dollars:
        ledger.set_mark(name, str(total).encode())
    return total


def forget_spending(ledger: Ledger, erased: RunRow) -> None:
    """A session's accounts go with its last run, so erasing one run refills no budget."""
    session, user = erased.session_tag, erased.user_tag
    same = "substr(session_tag, 1, 2) = ? AND session_tag = ? AND user_tag = ? LIMIT 1"
    if not ledger.runs(same, session[:2], session, user):
        accounts = f"{_SPENT} {session} {user} "
        sql = "DELETE FROM marks WHERE name BETWEEN ? AND ?"
        ledger.database.run(sql, (accounts + "0" * 24, accounts + "f" * 24))


class Controls:
    """A process's connection for governance that has no evidence plugin to write through."""

    exit_order: ClassVar[int] = 0

    def __init__(self, location: Location) -> None:
        self._location = location
        self.reset()

    @classmethod
    def shared(cls, location: Location) -> "Controls":
        return process.shared(("controls", location), lambda: cls(location))

    def reset(self) -> None:
        self.ledger = Ledger.open(self._location, create=True)

    def finish(self, deadline: float) -> None:
        self.ledger.database.close()

    def is_frozen(self) -> bool:
        """Makes no ledger where there is none."""
        return self.ledger.exists() and self.ledger.is_frozen()

    def transact(self, step: Callable[[Ledger], T]) -> T:
        _ = self.ledger.tag_key
        with self.ledger.database.transaction():
            result = step(self.ledger)
        self.ledger.database.tidy()
        return result
