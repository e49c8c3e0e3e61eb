"""The `policy`, `freeze` and `unfreeze` commands."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from loopgrid_otel.cli.options import home_option, json_option, open_ledger, signing_key_option
from loopgrid_otel.cli.output import count, say, say_json, warn
from loopgrid_otel.cli.usage import PATH, Argument, Command
from loopgrid_otel.errors import ConfigurationError, LedgerError
from loopgrid_otel.ledger import controls
from loopgrid_otel.settings import resolve_signing_key


@click.command(cls=Command)
@click.argument("file", cls=Argument, type=PATH, metavar="FILE", about="Policies, as YAML or JSON.")
@click.option("--tool", metavar="NAME", help="Try a call of it.")
@click.option("--args", metavar="JSON", help="The call's arguments, or - for standard input.")
@json_option
def policy(file: Path, tool: str | None, args: str | None, as_json: bool) -> None:
    """Validate a policy file, and try a call against it.

    Exit status: 0 valid or allowed, 1 denied, 2 not valid, 3 held for approval.
    """
    from loopgrid_otel.policy import Mode, load_policy_file

    if args is not None and tool is None:
        raise ConfigurationError("--args needs --tool.")
    policies, mode = load_policy_file(file)
    verdict = None if tool is None else policies.evaluate(tool, _arguments(args))
    told: dict[str, Any] = {
        "policies": [each.type for each in policies.policies],
        "mode": mode or Mode.ENFORCE,
        "digest": policies.digest,
    }
    if verdict:
        told |= {"action": verdict.outcome, "reason_codes": verdict.reason_codes}
        told |= {"tool_name": tool, "risk_score": verdict.risk_score}
    if as_json:
        say_json(told)
    else:
        say(f"{file} is valid: {count(len(told['policies']), 'rule')}, mode {told['mode']}.")
        say(f"  digest: {policies.digest}")
        if verdict:
            say(f"{verdict.outcome} {tool}: {', '.join(verdict.reason_codes)}")
    raise Exit({"DENY": 1, "CONFIRM": 3}.get(told.get("action", ""), 0))


@click.command(cls=Command)
@home_option
@signing_key_option
@json_option
def freeze(home: Path | None, signing_key: Path | None, as_json: bool) -> None:
    """Deny every next tool call of every worker that has GovernancePlugin and this ledger."""
    _switch(home, signing_key, frozen=True, as_json=as_json)


@click.command(cls=Command)
@home_option
@signing_key_option
@json_option
def unfreeze(home: Path | None, signing_key: Path | None, as_json: bool) -> None:
    """End a freeze."""
    _switch(home, signing_key, frozen=False, as_json=as_json)


def _switch(home: Path | None, signing_key: Path | None, *, frozen: bool, as_json: bool) -> None:
    with open_ledger(home) as ledger:
        if ledger.is_gateway():
            raise ConfigurationError("This ledger is a gateway's. Name the one that agents use.")
        was_frozen = ledger.is_frozen()
        record = partial(controls.record_alone, ledger, resolve_signing_key(signing_key))
        try:
            if frozen or was_frozen:
                controls.switch(ledger, frozen=frozen, record=record)
        except LedgerError:
            if ledger.is_frozen():
                warn("Agents are frozen, but this command could not be recorded.")
            raise
        name = ledger.database.name
    if as_json:
        say_json({"frozen": frozen, "was_frozen": was_frozen, "ledger": name})
    elif frozen:
        say(f"Frozen: GovernancePlugin denies every tool call on the ledger in {name}.")
        say("An agent without GovernancePlugin is not stopped.")
    else:
        say(f"{'Unfrozen' if was_frozen else 'Not frozen'}: the ledger in {name}.")


def _arguments(text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(sys.stdin.buffer.read() if text == "-" else text or "{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ConfigurationError("""--args must be a JSON object, such as '{"amount": 25}'.""")
    return value
