"""The order of a run's records, and how the run stands after them."""

import heapq
from collections.abc import Container, Iterable

from loopgrid_otel.evidence.record import RUN_OPENERS, UNCHANGED, Record

ByHash = dict[str, Record]


def in_order(ref: str, lane: ByHash) -> list[Record]:
    """The run's own records, each after the one that it links to."""
    records = {link: record for link, record in lane.items() if record.fields.get("ref") == ref}
    after: dict[str | None, list[tuple[int, str]]] = {}
    for link, record in records.items():
        before = record.fields.get("run_prev")
        after.setdefault(before if before in records else None, []).append((record.time_ns, link))
    ready = sorted(after.get(None, ()))
    ordered = []
    while ready:
        _, link = heapq.heappop(ready)
        ordered.append(records[link])
        for follower in after.get(link, ()):
            heapq.heappush(ready, follower)
    return ordered


def status_of(records: Iterable[Record], running_chains: Container[str] = ()) -> str:
    """How a run stands after these records, which are in order."""
    statuses = ["no_end"]
    for record in records:
        if record.kind in RUN_OPENERS:
            statuses.append("running" if record.chain in running_chains else "no_end")
        elif record.kind == "run_acknowledged":
            statuses.append("acknowledged")
        elif record.kind == "run_ended" and record.fields.get("status") != UNCHANGED:
            statuses.append(record.fields.get("status", "no_end"))
        elif record.kind == "run_ended":  # it stands as it did before that resume
            ended = (each for each in reversed(statuses) if each not in ("running", "no_end"))
            statuses.append(next(ended, UNCHANGED))
    return statuses[-1]
