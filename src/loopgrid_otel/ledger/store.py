"""The ledger: records, the index of runs, and small named marks."""

import hmac
import secrets
from typing import Any, Literal, NamedTuple, Self

import ormsgpack

from loopgrid_otel.errors import AmbiguousRunError, LedgerError, RunBlockedError, UnknownRunError
from loopgrid_otel.evidence.commitments import Opening, unpack_openings
from loopgrid_otel.evidence.record import MalformedRecord, Record, clear_text
from loopgrid_otel.evidence.standing import Standing
from loopgrid_otel.lazy import lazy
from loopgrid_otel.ledger.database import Database
from loopgrid_otel.ledger.home import Home
from loopgrid_otel.ledger.sqlite import SQLiteDatabase
from loopgrid_otel.settings import Location, Route

ERASED_TAG = "-" * 24
"""As long as a tag, so that it is written over the tag itself."""
FROZEN_MARK = "frozen"
GATEWAY_MARK = "gateway"
PAGE = 2000
"""Rows read at once, so that memory stays flat."""

_RUNS = "runs LEFT JOIN later_standings USING (ref)"
_STANDING = "coalesce(later_verdict, verdict), coalesce(later_review, review)"
_WRITING = "unanswered write "
_TOMBSTONE = "archived "
_IS_ARCHIVED = f"EXISTS (SELECT 1 FROM marks WHERE name = '{_TOMBSTONE}' || ref)"


class ArchivedRunError(UnknownRunError):
    """The run's records have been moved to an archive."""


class Tombstone(NamedTuple):
    """What the ledger remembers of an archived run, beside its index row. It is not signed."""

    archive: str
    file: str
    children: list[str]
    prints: list[bytes]
    """At a gateway, by which it knows a record that is sent again."""

    @staticmethod
    def print_of(record: Record) -> bytes:
        return bytes.fromhex(record.hash[:32])


class Doubt(NamedTuple):
    """A run with a write that Core may be at work on."""

    destination: str
    lane: str
    last_try: float
    """When it was last tried without an answer."""
    is_awaited: bool


class RunRow(NamedTuple):
    """An index entry. It is not signed, so nothing that is shown as evidence comes from it."""

    ref: str
    run: str
    app: str
    user_tag: str
    session_tag: str
    route: str
    trace: str
    verdict: str
    review: str

    @property
    def standing(self) -> Standing:
        return Standing(self.verdict, self.review)


class Stored(NamedTuple):
    id: int
    record: Record
    packed_openings: bytes | None

    @property
    def openings(self) -> dict[str, Opening]:
        return unpack_openings(self.packed_openings)


class Ledger:
    def __init__(self, location: Location, database: Database) -> None:
        self.location = location
        self.home = Home(location.home)
        self.database = database

    @classmethod
    def open(cls, location: Location, *, create: bool = False, durable: bool = True) -> Self:
        """Touches no file or server until first used."""
        if location.store:
            from loopgrid_otel.ledger.postgres import PostgresDatabase

            return cls(location, PostgresDatabase(location.store, create=create, durable=durable))
        return cls(location, SQLiteDatabase(Home(location.home), create=create, durable=durable))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def exists(self) -> bool:
        return self.database.exists()

    def is_gateway(self) -> bool:
        return self.mark(GATEWAY_MARK) is not None

    def is_frozen(self) -> bool:
        return self.mark(FROZEN_MARK) is not None

    def is_empty(self) -> bool:
        return not self.database.run("SELECT 1 FROM records LIMIT 1")

    def last_positions(self) -> dict[str, int]:
        """Each chain's last number, all at one moment."""
        return dict(self.database.run("SELECT chain, max(seq) FROM records GROUP BY chain"))

    def sealed_at(self, chain: str, seq: int) -> bytes | None:
        rows = self.database.run(
            "SELECT sealed FROM records WHERE chain = ? AND seq = ?", (chain, seq)
        )
        return rows[0][0] if rows else None

    def at(self, chain: str, seq: int) -> Stored | None:
        return next(iter(self.select("chain = ? AND seq = ?", chain, seq)), None)

    def head(self, chain: str) -> Record | None:
        found = self.select("chain = ? ORDER BY seq DESC LIMIT 1", chain)
        return found[0].record if found else None

    def lane(self, lane: str) -> list[Stored]:
        """A run's records and those that ride with it, in the order in which they were stored."""
        return self.select("lane = ? ORDER BY id", lane)

    def last_of_run(self, ref: str) -> Record | None:
        before = 1 << 62
        while found := self.select("lane = ? AND id < ? ORDER BY id DESC LIMIT 1", ref, before):
            if "ref" in found[0].record.fields:
                return found[0].record
            before = found[0].id
        return None

    def select(self, condition: str, *parameters: Any) -> list[Stored]:
        rows = self.database.run(
            f"SELECT id, sealed, openings FROM records WHERE {condition}", parameters
        )
        try:
            return [Stored(id_, Record.parse(sealed), openings) for id_, sealed, openings in rows]
        except MalformedRecord as error:
            raise LedgerError(
                f"A record in the ledger is damaged: {error}. Run: loopgrid-otel verify"
            ) from None

    def runs(self, condition: str, *parameters: Any) -> list[RunRow]:
        return list(self._runs(condition, *parameters))

    def _runs(self, condition: str, *parameters: Any) -> dict[RunRow, bool]:
        """Each with whether it is archived."""
        sql = (
            "SELECT ref, run, app, user_tag, session_tag, route, trace, "
            f"{_STANDING}, {_IS_ARCHIVED} FROM {_RUNS} WHERE {condition}"
        )
        return {RunRow(*row[:-1]): bool(row[-1]) for row in self.database.run(sql, parameters)}

    def find_run(self, run_id: str, *, archived_too: bool = False) -> RunRow:
        """The one run with this id, which may be the application's or our own reference."""
        name = clear_text(run_id)
        # Our reference wins, so that no caller can shadow a run by choosing it as an id.
        found = self._runs("ref = ?", name) or self._runs("run = ? ORDER BY ref LIMIT 10", name)
        if not found:
            raise UnknownRunError(f"No run has the id {name!r}. List them with: loopgrid-otel runs")
        if len(found) > 1:
            raise AmbiguousRunError(
                f"Runs in several sessions have the id {name!r}. Give each run its own id, or "
                f"name one by its reference: {', '.join(row.ref for row in found)}"
            )
        [(row, is_archived)] = found.items()
        if is_archived and not archived_too:
            raise ArchivedRunError(f"{self._archived(row)} The ledger takes nothing more for it.")
        return row

    def find_in_session(self, run: str, app: str, user: str, session: str) -> RunRow | None:
        """Refuses an archived run, which would otherwise begin anew without its policy."""
        found = self._runs(
            "run = ? AND app = ? AND user_tag = ? AND session_tag = ? ORDER BY ref DESC LIMIT 1",
            *(run, app, self.tag(user), self.tag(session)),
        )
        row = next(iter(found), None)
        if row and found[row]:
            raise RunBlockedError(f"{self._archived(row)} It cannot be resumed: start a new run.")
        if not row:
            erased = self._runs("run = ? AND app = ? AND session_tag = ?", run, app, ERASED_TAG)
            if any(each.standing.denial for each in erased):
                raise RunBlockedError(
                    f"An erased run that policy held back has the id {run!r}, and this may be its "
                    "session. Start a new run with another id."
                )
        return row

    def unarchived_refs(self, after: str, before: str, limit: int) -> list[str]:
        sql = f"SELECT ref FROM runs WHERE ref > ? AND ref < ? AND NOT {_IS_ARCHIVED} ORDER BY ref"
        return [row[0] for row in self.database.run(f"{sql} LIMIT {limit}", (after, before))]

    def archived_refs(self, first: str, before: str) -> list[str]:
        sql = f"SELECT ref FROM runs WHERE ref >= ? AND ref < ? AND {_IS_ARCHIVED} ORDER BY ref"
        return [row[0] for row in self.database.run(sql, (first, before))]

    def tombstone(self, ref: str) -> Tombstone | None:
        packed = self.mark(_TOMBSTONE + ref)
        return Tombstone(*ormsgpack.unpackb(packed)) if packed else None

    def set_tombstone(self, ref: str, tombstone: Tombstone) -> None:
        self.set_mark(_TOMBSTONE + ref, ormsgpack.packb(tuple(tombstone)))

    def archived_openings(self, ref: str) -> dict[tuple[str, int], bytes]:
        """The packed salts and kept values of an archived run, by chain and number."""
        sql = "SELECT chain, seq, openings FROM archived_openings WHERE lane = ?"
        rows = self.database.run(sql, (ref,)) if self.tombstone(ref) else []
        return {(chain, seq): packed for chain, seq, packed in rows}

    def openings_of(self, record: Record) -> dict[str, Opening]:
        if stored := self.at(record.chain, record.seq):
            return stored.openings
        return unpack_openings(self.archived_openings(record.lane).get((record.chain, record.seq)))

    def _archived(self, row: RunRow) -> str:
        tombstone = self.tombstone(row.ref)
        return f"The run {row.run!r} has been moved to the archive {tombstone and tombstone.file}."

    def runs_of(self, subject: Literal["user", "session"], private_id: str) -> list[RunRow]:
        tag = self.tag(private_id)
        return self.runs(
            f"substr({subject}_tag, 1, 2) = ? AND {subject}_tag = ? ORDER BY ref", tag[:2], tag
        )

    def standing(self, ref: str) -> Standing:
        rows = self.database.run(f"SELECT {_STANDING} FROM {_RUNS} WHERE ref = ?", (ref,))
        return Standing(*rows[0]) if rows else Standing()

    def set_standing(self, ref: str, standing: Standing) -> None:
        self.database.run(
            "INSERT INTO later_standings VALUES (?, ?, ?) ON CONFLICT (ref) DO UPDATE "
            "SET later_verdict = excluded.later_verdict, later_review = excluded.later_review",
            (ref, *standing),
        )

    def unanswered_writes(self) -> list[Doubt]:
        # The bounds lead through the index, in any collation.
        sql = "SELECT value FROM marks WHERE name BETWEEN ? AND 'v' AND name LIKE ?"
        rows = self.database.run(sql, (_WRITING, _WRITING + "%"))
        return [Doubt(*ormsgpack.unpackb(packed)) for (packed,) in rows]

    def set_unanswered_write(self, destination: str, doubt: Doubt | None) -> None:
        self.set_mark(_WRITING + destination, ormsgpack.packb(tuple(doubt)) if doubt else None)

    def tag(self, private_id: str) -> str:
        """A keyed hash, to find things by an id that must not be stored."""
        text = private_id.encode(errors="surrogatepass")
        return hmac.digest(self.tag_key, text, "sha256")[:12].hex()

    @lazy
    def tag_key(self) -> bytes:
        """First read outside any transaction, since a rollback would lose a new key."""
        while not (key := self.mark("tag key")):
            self.add_mark("tag key", secrets.token_bytes(32))
        return key

    def mark(self, name: str) -> bytes | None:
        rows = self.database.run("SELECT value FROM marks WHERE name = ?", (name,))
        return rows[0][0] if rows else None

    def add_mark(self, name: str, value: bytes) -> bool:
        """Set a mark unless it is set. Of all who try, one gets True."""
        sql = "INSERT INTO marks VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING name"
        return bool(self.database.run(sql, (name, value)))

    def set_mark(self, name: str, value: bytes | None) -> None:
        if value is None:
            self.database.run("DELETE FROM marks WHERE name = ?", (name,))
        else:
            self.database.run(
                "INSERT INTO marks VALUES (?, ?) "
                "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                (name, value),
            )


def route_text(route: Route) -> str:
    return "\n".join(route)


def route_from(text: str) -> Route:
    return tuple(text.splitlines())
