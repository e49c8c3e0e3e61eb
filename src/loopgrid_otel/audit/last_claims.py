"""No record of a run names its last claim, so only the chains around it can show that loss."""

from collections.abc import Callable
from dataclasses import dataclass

from loopgrid_otel.audit.archived import Archived
from loopgrid_otel.audit.authenticity import Trust
from loopgrid_otel.audit.chains import CRASH_OR_CUT, ChainJudge
from loopgrid_otel.audit.report import LAST_CLAIM, Finding, Report
from loopgrid_otel.audit.source import LedgerSource, Source, parsed
from loopgrid_otel.evidence.heads import HEADS_PER_RECORD, Head, named_heads
from loopgrid_otel.evidence.record import MalformedRecord, Record

MOST_ALWAYS_READ = 10_000
"""Records. Up to here, reading a ledger takes less time than starting a command."""

NO_COVERAGE = Finding(
    "no_coverage", "Judged without its chains, so the loss of a last claim or resume may not show"
)
COUNTED = Finding(
    "counted", "The rest of the ledger was counted, and not read. verify reads it, with --run too"
)


@dataclass
class LastClaims:
    """Step 14 of docs/format.md, for runs that have been judged into `report`."""

    source: Source
    trust: Trust
    report: Report
    chains: set[str]
    """Those with a record that is filed with one of the runs."""
    start: Record
    """The earliest of the runs' starts."""

    def judge(self, on_read: Callable[[int], None], *, may_count: bool) -> None:
        """Counting finds what was removed, and only reading finds a row put in its place."""
        source, report = self.source, self.report
        if not (source.has_every_chain or source.was_written_here(self.start)):
            report.notes.append(NO_COVERAGE)
        elif may_count and isinstance(source, LedgerSource) and self._is_large_and_adds_up(source):
            report.notes.append(COUNTED)
        else:
            self._read_all(on_read)

    def _read_all(self, on_read: Callable[[int], None]) -> None:
        source, report, whole = self.source, self.report, Report("")
        source.screen(self.trust.keys, whole, None)
        losses = whole.faults.copy()
        losses += ChainJudge(source, self.trust, whole, on_read).judge()
        if losses:
            message = f"A claim for the run may be lost, since the whole is invalid: {losses[0]}"
            report.add(Finding(LAST_CLAIM, message))
        reported = {finding.chain for finding in report.unfinished}
        for chain in dict.fromkeys(f.chain for f in whole.unfinished if f.cause == "no_end"):
            head = whole.heads[chain or ""]
            last = parsed(source.sealed_at(head.chain, head.seq))
            if chain not in reported and (not last or self._may_have_had_claim(last)):
                message = f"the chain has no signed end, so a claim may be lost. {CRASH_OR_CUT}"
                report.add(Finding(LAST_CLAIM, message, head.chain, head.seq))

    def _may_have_had_claim(self, last: Record) -> bool:
        """A chain that stops before the runs began is taken for a crash that came before them."""
        is_since = last.chain in self.chains or last.time_ns >= self.start.time_ns
        return is_since and "final" not in last.fields

    def _is_large_and_adds_up(self, source: LedgerSource) -> bool:
        """In time that grows with the number of chains, apart from one count by the database."""
        archived, needed = Archived(source, self.trust), list(source.promised().items())
        stored, ends = source.ends_of_chains()
        if stored <= MOST_ALWAYS_READ:
            return False
        lengths: dict[str, int] = {}
        for sealed_first, sealed_last in ends:
            first, last = parsed(sealed_first), parsed(sealed_last)
            if not (first and last) or self._is_dead_and_doubtful(last):
                return False
            lengths[last.chain] = last.seq + 1
            stored += archived.count(last.chain, 0, last.seq)
            try:
                needed += ((head.chain, head.seq) for head in self._named_at_start(first))
            except MalformedRecord:
                return False
        is_each_there = all(seq < lengths.get(chain, 0) for chain, seq in needed)
        return is_each_there and stored == sum(lengths.values())

    def _is_dead_and_doubtful(self, last: Record) -> bool:
        if not self._may_have_had_claim(last) or self.source.was_running(last.chain, last.seq):
            return False
        head = str(Head.of(last))
        beside = filter(None, map(parsed, self.source.sealed_in_lane(last.lane)))
        return not any(
            each.kind == "chain_acknowledged" and each.fields.get("head.0") == head
            for each in beside
        )

    def _named_at_start(self, first: Record) -> list[Head]:
        heads, seq = named_heads(first.fields), 1
        while len(heads) == seq * HEADS_PER_RECORD:
            record = parsed(self.source.sealed_at(first.chain, seq))
            heads, seq = heads + (named_heads(record.fields) if record else []), seq + 1
        return heads
