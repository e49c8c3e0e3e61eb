"""Commands that move old evidence out of the ledger, or copy it."""

import shlex
from pathlib import Path

import click

from loopgrid_otel.audit.listing import parse_time
from loopgrid_otel.audit.verifier import verify
from loopgrid_otel.cli.options import (
    home_option,
    json_option,
    open_ledger,
    signing_key_option,
    statement_signer,
)
from loopgrid_otel.cli.output import count, refuse_own_file, say, say_json, stop_if_invalid
from loopgrid_otel.cli.progress import progress
from loopgrid_otel.cli.usage import PATH, Argument, Command


@click.command(cls=Command)
@click.option(
    "--before",
    required=True,
    metavar="TIME",
    help="Take runs with no record since: 2027-01-31, or an age like 90d.",
)
@click.option(
    "--output", "-o", type=PATH, required=True, metavar="FILE", help="A new file. *.gz is gzipped."
)
@home_option
@signing_key_option
@json_option
def archive(
    before: str, output: Path, home: Path | None, signing_key: Path | None, as_json: bool
) -> None:
    """Move old, delivered runs out of the ledger, into a file that verifies together with it.

    It is safe beside running agents. An archived run takes no more claims and cannot be resumed.
    Its salts and kept values stay in the ledger, for bundle and erase.
    """
    from loopgrid_otel.audit.archiving import REASONS, Archiving

    before_ns, file = parse_time(before), output.resolve()
    with open_ledger(home) as ledger, progress("Archiving") as advance:
        refuse_own_file(output, ledger.home)
        moved = Archiving(ledger, before_ns, advance)
        report = moved.move_to(file, statement_signer(ledger, signing_key))
    stop_if_invalid(report, "The ledger is invalid, so nothing is archived.")
    if as_json:
        written = str(file) if file.exists() else None
        counts = {"runs": moved.runs, "records": moved.records, "stayed": moved.stayed}
        return say_json({"file": written, **counts})
    if file.exists():
        say(f"Moved {count(moved.runs, 'run')}, {count(moved.records, 'record')}, to {file}.")
        stored = (
            "$LOOPGRID_OTEL_STORE" if ledger.location.store else shlex.quote(str(ledger.home.path))
        )
        say(f"To check both: loopgrid-otel verify {stored} {shlex.quote(str(output))}")
    else:
        say("No run can be archived, so no file is written.")
    for reason, runs in moved.stayed.items():
        say(f"  stayed: {count(runs, 'run')} {REASONS[reason]}")
    return None


@click.command(cls=Command)
@click.argument("folder", cls=Argument, type=PATH, metavar="FOLDER", about="A new folder.")
@click.option("--with-key", is_flag=True, help="Also copy the home's private signing key.")
@home_option
@json_option
def backup(folder: Path, with_key: bool, home: Path | None, as_json: bool) -> None:
    """Copy the ledger and the public keys to a private folder, and verify the copy.

    It is safe beside running agents. The copy is a home: to restore it, put it in the home's
    place, with the signing key. It holds salts and kept values, which erase does not reach there.
    """
    from loopgrid_otel.ledger.backup import back_up

    with open_ledger(home) as ledger, progress("Backing up") as advance:
        back_up(ledger, folder.resolve(), with_key=with_key)
        report = verify(folder, home=folder, on_read=advance)
    stop_if_invalid(report, f"The copy in {folder} is made, but is invalid.")
    if as_json:
        facts = {"records": report.records, "verdict": report.verdict, "has_key": with_key}
        return say_json({"folder": str(folder), **facts})
    say(f"Copied {count(report.records, 'record')} to {folder}, and verified them.")
    if report.unfinished:
        say("Open chains have no end in a copy. After a restore, run: loopgrid-otel acknowledge")
    if with_key:
        return say("It holds the signing key, so whoever reads it can sign as you.")
    return say("The signing key is not in it. Keep that apart, or pass --with-key.")
