"""Destroys what could open a run's commitments or tie it to a person. The records stay."""

from collections.abc import Iterable
from dataclasses import dataclass

from loopgrid_otel.errors import ClaimConflictError
from loopgrid_otel.evidence.commitments import unpack_openings
from loopgrid_otel.evidence.record import PASSES_BEGUN
from loopgrid_otel.ledger.controls import forget_spending
from loopgrid_otel.ledger.fact import Claim, Fact
from loopgrid_otel.ledger.recorder import Recorder
from loopgrid_otel.ledger.store import ERASED_TAG, Ledger, RunRow, Stored, route_from

_RUNS_PER_COMMIT = 200


@dataclass(frozen=True)
class Erasure:
    """What there is to erase of one run, and where its records have been."""

    run: str
    ref: str
    salts: int
    kept_values: int
    sent_to: list[str]


def survey(ledger: Ledger, rows: Iterable[RunRow]) -> list[Erasure]:
    """These runs and the runs that they started. Raises if one is still being written."""
    waiting, found = list(rows), {}
    running = ledger.database.running_chains()
    for row in waiting:
        if row.ref in found:
            continue
        lane = _own_records(ledger, row.ref)
        steps = (PASSES_BEGUN.get(s.record.kind, 0) for s in lane if s.record.chain in running)
        if sum(steps) > 0:
            raise ClaimConflictError(
                f"The run {row.run!r} is still going on, and would leave new content behind. "
                "Erase when it has ended."
            )
        tombstone = ledger.tombstone(row.ref)
        children = [stored.record.fields.get("child_ref") for stored in lane]
        for child in filter(None, [*children, *(tombstone.children if tombstone else ())]):
            waiting += ledger.runs("ref = ?", child)
        packed = [*(s.packed_openings for s in lane), *ledger.archived_openings(row.ref).values()]
        openings = [opening for each in packed for opening in unpack_openings(each).values()]
        kept = sum(opening.kept is not None for opening in openings)
        found[row.ref] = Erasure(row.run, row.ref, len(openings), kept, _sent_to(ledger, row, lane))
    return list(found.values())


def erase(recorder: Recorder, erasures: list[Erasure], scope: str) -> bool:
    """Each run's erasure and its record are one transaction. False if old copies may remain."""
    ledger = recorder.ledger
    archived = [erasure for erasure in erasures if ledger.tombstone(erasure.ref)]
    for start in reversed(range(0, len(archived), _RUNS_PER_COMMIT)):
        _erase_archived(recorder, archived[start : start + _RUNS_PER_COMMIT], scope)
    done = {erasure.ref for erasure in archived}
    erasures = [erasure for erasure in erasures if erasure.ref not in done]
    facts = [Fact("content_erased", {"scope": scope}) for _ in erasures]
    for fact, erasure in zip(facts, erasures, strict=True):
        fact.claim = Claim(erasure.ref, effect=lambda ref: _destroy(ledger, ref))
    # Nested runs first: after an interruption, the run that leads to them can still be found.
    facts.reverse()
    for start in range(0, len(facts), _RUNS_PER_COMMIT):
        end = start + _RUNS_PER_COMMIT
        recorder.store(facts[start:end], end_chains=end >= len(facts))
    if refusal := next((fact.refusal for fact in facts if fact.refusal), None):
        raise refusal
    return ledger.database.scrub()


def _erase_archived(recorder: Recorder, erasures: list[Erasure], scope: str) -> None:
    """No record can join an archived run. In this order, a stopped erasure can be repeated."""
    ledger, database = recorder.ledger, recorder.ledger.database
    _ = recorder.signer  # without a key, nothing is destroyed
    with database.transaction():
        for erasure in erasures:
            for place, packed in ledger.archived_openings(erasure.ref).items():
                database.run(
                    "UPDATE archived_openings SET openings = ? "
                    "WHERE lane = ? AND chain = ? AND seq = ?",
                    (bytes(len(packed)), erasure.ref, *place),
                )
    facts = [Fact("content_erased", {"scope": scope, "archived_ref": e.ref}) for e in erasures]
    recorder.store(facts, end_chains=True)
    with database.transaction():
        for erasure in erasures:
            _destroy(ledger, erasure.ref)


def _destroy(ledger: Ledger, ref: str) -> None:
    run = ledger.database.run
    # Written over at the same length: a row that shrinks may be moved, and leave a copy behind.
    for stored in _own_records(ledger, ref):
        if stored.openings:
            zeros = bytes(len(stored.packed_openings or b""))
            run("UPDATE records SET openings = ? WHERE id = ?", (zeros, stored.id))
    rows = ledger.runs("ref = ? AND session_tag != ?", ref, ERASED_TAG)
    run(
        "UPDATE runs SET user_tag = ?, session_tag = ? WHERE ref = ?", (ERASED_TAG, ERASED_TAG, ref)
    )
    for row in rows:
        forget_spending(ledger, row)


def _own_records(ledger: Ledger, ref: str) -> list[Stored]:
    return [stored for stored in ledger.lane(ref) if "ref" in stored.record.fields]


def _sent_to(ledger: Ledger, row: RunRow, lane: list[Stored]) -> list[str]:
    """A record whose reply was lost is still pending, so a tried destination counts too."""
    run = ledger.database.run
    tried = {to for (to,) in run("SELECT destination FROM progress WHERE lane = ?", (row.ref,))}
    tried |= {each.destination for each in ledger.unanswered_writes() if each.lane == row.ref}
    sql = "SELECT 1 FROM outbox WHERE destination = ? AND record = ?"
    reached = {to for to in route_from(row.route) if not (lane and run(sql, (to, lane[0].id)))}
    return sorted(tried | reached)
