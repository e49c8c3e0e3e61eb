"""Checks a claim against the ledger, inside the batch that writes it."""

from loopgrid_otel.errors import ClaimConflictError
from loopgrid_otel.evidence.commitments import PREFIX, commitment
from loopgrid_otel.evidence.record import Record
from loopgrid_otel.ledger.batch import Batch
from loopgrid_otel.ledger.fact import Claim, Fact
from loopgrid_otel.ledger.store import ERASED_TAG, RunRow, Stored, route_from


def add_claim(batch: Batch, fact: Fact, claim: Claim) -> Record:
    """Return the claim's record, which is the earlier one if its idempotency key is known."""
    if claim.steps:
        for step in claim.steps:
            for earlier in step(batch.lock()) or ():
                batch.add(earlier)
        return batch.add(fact)
    run = batch.found_runs.get(claim.run_id)
    if run is None:
        run = batch.found_runs[claim.run_id] = batch.read().find_run(claim.run_id)
    _attach(fact, run)
    if claim.idempotency_key is None and not (claim.change or claim.effect):
        return batch.add(fact)

    ledger = batch.write()
    ledger.database.exclude_others(run.ref)
    mark = None
    if claim.idempotency_key is not None:
        mark = f"once {run.ref} {ledger.tag(claim.idempotency_key)}"
        if position := ledger.mark(mark):
            chain, seq = position.decode().split()
            return _repeated(fact, ledger.at(chain, int(seq)))
    standing = claim.change(ledger.standing(run.ref)) if claim.change else None
    if claim.effect:
        claim.effect(run.ref)
    record = batch.add(fact)
    if standing:
        ledger.set_standing(run.ref, standing)
    if mark:
        ledger.set_mark(mark, f"{record.chain} {record.seq}".encode())
    return record


def _attach(fact: Fact, run: RunRow) -> None:
    """A claim goes where its run went, and shows in its run's trace, whoever makes it."""
    fact.fields["ref"], fact.fields["run"] = run.ref, run.run
    fact.route = route_from(run.route)
    if run.session_tag == ERASED_TAG:  # erasing its user again could not find what was kept now
        fact.openings = {}
    if run.trace:
        fact.fields["trace"], fact.fields["parent"], sampled = run.trace.split()
        fact.sampled = sampled == "1"


def _repeated(fact: Fact, earlier: Stored | None) -> Record:
    if not earlier or not (openings := earlier.openings):
        raise ClaimConflictError(
            "This idempotency key was used for a claim that has been erased, so the two cannot "
            "be compared. Use a new key."
        )
    fields = earlier.record.fields
    is_same = (
        all(fields.get(name) == fact.fields.get(name) for name in ("kind", "name"))
        and openings.keys() == fact.digests.keys()
        and all(
            fields[PREFIX + name] == commitment(openings[name].salt, digest)
            for name, digest in fact.digests.items()
        )
    )
    if not is_same:
        raise ClaimConflictError(
            "This run already has a claim with this idempotency key and a different value."
        )
    return earlier.record
