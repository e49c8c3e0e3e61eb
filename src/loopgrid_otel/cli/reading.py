"""Commands that show what is in the evidence."""

import csv
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

import click
from click.exceptions import Exit

from loopgrid_otel.audit import listing
from loopgrid_otel.audit.archived import ARCHIVE_LANE
from loopgrid_otel.audit.listing import RunFilter, RunSummary, newest_runs, timestamp
from loopgrid_otel.audit.timeline import describe
from loopgrid_otel.cli.options import (
    home_option,
    json_option,
    key_option,
    open_ledger,
    sources_argument,
)
from loopgrid_otel.cli.output import (
    output_to,
    say,
    say_json,
    say_report,
    say_table,
    say_timeline,
    warn,
)
from loopgrid_otel.cli.progress import progress
from loopgrid_otel.cli.usage import PATH, Argument, Command
from loopgrid_otel.errors import ConfigurationError, UnknownRunError
from loopgrid_otel.ledger.following import follow
from loopgrid_otel.ledger.home import Home
from loopgrid_otel.ledger.store import PAGE
from loopgrid_otel.settings import resolve_home

TAIL_POLL_S = 0.1
TABLE_LIMIT = 50
ROWS_PER_TABLE = 1000
"""A longer listing is printed as several tables, so that memory stays flat."""

# What a spreadsheet would run as a formula, or round or shorten as a number.
_NOT_KEPT_AS_TEXT = re.compile(r"\s*[-=+@']|(0\d+|\d{12,}|\d+[eE]\d+)$")


@click.command(cls=Command)
@click.option(
    "--since", metavar="TIME", help="Began at or after: 2027-01-31, 2027-01-31T14:00 (UTC), 2h, 7d."
)
@click.option("--until", metavar="TIME", help="Began before this time.")
@click.option("--agent", metavar="NAME", help="This agent took part.")
@click.option("--tool", metavar="NAME", help="This tool was asked for.")
@click.option("--status", metavar="WORD", help=f"{', '.join(listing.STATUSES)}.")
@click.option(
    "--verdict", metavar="WORD", help=f"Of the run or of a call: {', '.join(listing.VERDICTS)}."
)
@click.option("--session", metavar="ID", help="ADK's session id.")
@click.option("--user", metavar="ID", help="ADK's user id.")
@click.option(
    "--unclaimed", is_flag=True, help="Has a tool result, but lacks an execution claim or outcome."
)
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    help=f"0 lists all. Default: {TABLE_LIMIT}, or all as JSON or CSV.",
)
@home_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def runs(
    since: str | None,
    until: str | None,
    agent: str | None,
    tool: str | None,
    status: str | None,
    verdict: str | None,
    session: str | None,
    user: str | None,
    unclaimed: bool,
    limit: int | None,
    home: Path | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """List the runs in the ledger, newest first. This checks no signature: verify does."""
    if as_json and as_csv:
        raise ConfigurationError("Choose --json or --csv, not both.")
    wanted = RunFilter(
        since_ns=None if since is None else listing.parse_time(since),
        until_ns=None if until is None else listing.parse_time(until),
        agent=agent,
        tool=tool,
        status=_one_of(listing.STATUSES, status, "--status"),
        verdict=_one_of(listing.VERDICTS, verdict, "--verdict"),
        session=session,
        user=user,
        unclaimed=unclaimed,
    )
    if limit is None:
        limit = 0 if as_json or as_csv else TABLE_LIMIT
    with open_ledger(home) as ledger:
        # Rows that stream to the terminal are their own progress.
        is_streaming = not 0 < limit < ROWS_PER_TABLE
        write = _say_json_array if as_json else _say_csv if as_csv else _say_tables
        with progress("Runs read:", hidden=is_streaming and sys.stdout.isatty()) as advance:
            summaries = newest_runs(ledger, wanted, advance)
            chosen = itertools.islice(summaries, limit or None)
            if is_streaming:
                write(chosen)
            held = list(chosen)
            has_more = next(summaries, None) is not None
        has_archives = bool(ledger.select("lane = ? LIMIT 1", ARCHIVE_LANE))
    if not is_streaming:
        write(iter(held))
    if has_more:
        warn(f"Only the newest {limit} runs are listed. --limit 0 lists all.")
    elif has_archives:
        warn("Archived runs are not listed. verify names their files.")


def _one_of(words: Sequence[str], given: str | None, option: str) -> str | None:
    word = given if given is None else re.sub("[ -]", "_", given.strip().lower())
    if word is not None and word not in words:
        raise ConfigurationError(f"{option} takes one of: {', '.join(words)}.")
    return word


def _say_tables(summaries: Iterator[RunSummary]) -> None:
    header = ("RUN", "STARTED", "AGENT", "STATUS", "POLICY", "CLAIMS", "TOOLS")
    rows = (
        (s.run, s.started, s.agent, s.status, s.policy, _claims(s), ", ".join(s.tools))
        for s in summaries
    )
    say_table(header, list(itertools.islice(rows, ROWS_PER_TABLE)))
    while more := list(itertools.islice(rows, ROWS_PER_TABLE)):
        say_table(header, more)


def _claims(summary: RunSummary) -> str:
    made = (summary.has_execution_claim, summary.has_outcome)
    return ", ".join(itertools.compress(("executed", "outcome"), made))


def _say_json_array(summaries: Iterator[RunSummary]) -> None:
    lead = "["
    for summary in summaries:
        print(lead, json.dumps(vars(summary)), sep="\n  ", end="")
        lead = ","
    print("[]" if lead == "[" else "\n]")


def _say_csv(summaries: Iterator[RunSummary]) -> None:
    # All are quoted, since some spreadsheets would also split a cell at a semicolon.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(column.name for column in fields(RunSummary))
    writer.writerows(map(_cell, vars(summary).values()) for summary in summaries)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    return f"'{text}" if _NOT_KEPT_AS_TEXT.match(text) else text


@click.command(cls=Command)
@click.argument("run", cls=Argument, metavar="RUN", about="A run's id, as `runs` lists it.")
@sources_argument
@key_option
@click.option("--html", type=PATH, metavar="FILE", help="Write a report for non-engineers.")
@home_option
@json_option
def show(
    run: str,
    sources: tuple[str, ...],
    key: tuple[Path, ...],
    html: Path | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Verify one run and draw its authentic records as a tree. Exits as verify does."""
    from loopgrid_otel.audit.verifier import judge_runs, opened

    check_report_file(html)
    with progress("Reading the run"), opened(sources, key, home, run=run) as (source, keys):
        report, found = judge_runs(source, keys, run)
    if not found:
        advice = "" if sources else " List them with: loopgrid-otel runs"
        raise UnknownRunError(f"No run has the id {run!r} in {source.name}.{advice}")
    if html:
        from loopgrid_otel.audit.html import render

        with output_to(html, Home(resolve_home(home))) as out:
            out.write(render(run, report, found).encode())
    if as_json:
        timeline = [record.attributes() for records in found.values() for record in records]
        say_json({**report.as_dict(), "timeline": timeline})
    else:
        say_timeline(found)
        say()
        say_report(report)
        if html:
            say(f"  report: {html}")
    raise Exit(report.exit_code)


def check_report_file(file: Path | None) -> None:
    """`show RUN --html export.jsonl` is an easy slip, and would destroy the evidence."""
    is_page = file and file.suffix.lower() in (".html", ".htm")
    if file and not is_page and file.is_file() and file.stat().st_size:
        raise ConfigurationError(
            f"--html would overwrite {file}, which is not named *.html. Name the report's file."
        )


@click.command(cls=Command)
@click.option(
    "--lines",
    "-n",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    help="Earlier records too.",
)
@home_option
@json_option
def tail(lines: int, home: Path | None, as_json: bool) -> None:
    """Print records as they are stored, until interrupted. This checks no signature."""
    with open_ledger(home) as ledger:
        is_new = not ledger.exists()
        if is_new:
            warn(f"Waiting for a ledger in {ledger.database.name}")
        while not ledger.exists():
            time.sleep(TAIL_POLL_S)
        earlier = [] if is_new else ledger.select("id > 0 ORDER BY id DESC LIMIT 1 OFFSET ?", lines)
        for page in follow(ledger, earlier[0].id if earlier else 0):
            for _, record, _ in page:
                if as_json:
                    say_json(record.attributes(), indent=None)
                else:
                    run = record.fields.get("run", "-")
                    say(f"{timestamp(record.time_ns)}  {run}  {describe(record.fields)}")
            sys.stdout.flush()
            if len(page) < PAGE:
                time.sleep(TAIL_POLL_S)
