"""A run's last claim, lost from a ledger in which only that run is asked for."""

import asyncio
import shutil

import pytest

from loopgrid_otel import LoopGridADKPlugin, verify
from loopgrid_otel.audit import last_claims
from loopgrid_otel.evidence.heads import HEADS_PER_RECORD
from loopgrid_otel.ledger.fact import Fact
from loopgrid_otel.ledger.recorder import Recorder
from loopgrid_otel.ledger.store import Ledger
from loopgrid_otel.settings import Location
from tests.audit import independent_verifier as independent
from tests.audit.helpers import (
    causes,
    command,
    copy_of,
    key_file,
    observe,
    refund,
    sql,
    succeed,
    writer_in_a_tool,
)
from tests.support import Shop, stored


@pytest.fixture(params=["read", "counted"])
def way(request, monkeypatch):
    if request.param == "counted":
        monkeypatch.setattr(last_claims, "MOST_ALWAYS_READ", 0)
    return request.param


@pytest.fixture(scope="module")
def claimed(tmp_path_factory):
    """The last claim for case-1 lies among other runs' records, in the newest chain."""

    async def history(home):
        await refund("case-1", home=home)
        plugin = LoopGridADKPlugin(home=home)
        await Shop(plugin).run("case-2")
        await plugin.observe_outcome("case-1", "refunded")
        await Shop(plugin).run("case-3")
        await plugin.close()

    asyncio.run(history(home := tmp_path_factory.mktemp("claimed") / "home"))
    return home


@pytest.fixture
def claim(claimed, home):
    shutil.copytree(claimed, home)
    return next(row for row in stored() if row.record.kind == "outcome_observed")


def exits(folder, home, run="case-1"):
    """Of `verify --run`, of `show`, and of verifying the bundle if one is made."""
    file, key = folder / "bundle", key_file(home, folder)
    made = command("bundle", run, "-o", file, "--home", home).code
    return (
        command("verify", "--run", run, "--home", home).code,
        command("show", run, "--home", home).code,
        made or command("verify", file, "--key", key).code,
    )


def is_counted(run="case-1"):
    return [note["cause"] for note in succeed("show", run, "--json").json["notes"]] == ["counted"]


def test_a_whole_ledger_is_valid_and_says_if_it_was_only_counted(way, claim, home, tmp_path):
    assert exits(tmp_path, home) == (0, 0, 0)
    assert is_counted() == (way == "counted")
    assert verify(run="case-1").notes == []


@pytest.mark.parametrize("condition", ["id = ?", "id >= ?"])
def test_a_deleted_claim_or_a_cut_tail_is_incomplete(way, claim, home, tmp_path, condition):
    sql(home, f"DELETE FROM records WHERE {condition}", claim.id)
    assert exits(tmp_path, home) == (3, 3, 3)
    assert causes(verify(run="case-1")) == ["claim_may_be_lost"]
    text, key = (tmp_path / "bundle").read_text(), (tmp_path / "key.pem").read_bytes()
    assert independent.verdict(text, key) == "incomplete"
    command("export", "-o", export := tmp_path / "export")
    assert verify(export, key=key, run="case-1").verdict == "incomplete"


def test_no_single_row_can_be_deleted_unnoticed(way, claim, home, tmp_path):
    for row in stored():
        sql(copy := copy_of(home, tmp_path), "DELETE FROM records WHERE id = ?", row.id)
        assert command("show", "case-1", "--home", copy).code in (1, 3), row.record.kind


@pytest.mark.parametrize("is_named", [False, True])
async def test_the_claims_whole_chain_cannot_be_deleted(way, claim, home, tmp_path, is_named):
    if is_named:
        await refund("case-4")
    sql(home, "DELETE FROM records WHERE chain = ?", claim.record.chain)
    assert exits(tmp_path, home) == (3, 3, 3)


def test_heads_past_a_chains_first_record_count_too(way, claim, home, tmp_path):
    with Ledger.open(Location(home)) as ledger:
        for number in range(HEADS_PER_RECORD + 2):
            sql(home, "DELETE FROM unnamed_chains")
            if number > HEADS_PER_RECORD:  # so that the last chain alone names all the others
                earlier = [(row.record.chain, "") for row in stored() if not row.record.seq]
                ledger.database.insert("unnamed_chains", earlier[2:])
            Recorder(ledger, None).store([Fact("fact_recorded")], end_chains=True)
    assert is_counted() == (way == "counted")
    page = next(row.record for row in stored() if row.record.kind == "heads_named")
    sql(home, "DELETE FROM records WHERE chain = ?", page.fields["head.0"].partition(":")[0])
    assert exits(tmp_path, home) == (3, 3, 3)


@pytest.mark.parametrize(
    "change",
    [
        "SET lane = 'other'",
        "SET lane = 'other', sealed = replace(sealed, '\"key\":\"', '\"key\":\"0')",
        "SET lane = 'other', sealed = x''",
    ],
)
def test_a_claim_hidden_in_its_row_is_found_by_reading(way, claim, home, tmp_path, change):
    sql(home, f"UPDATE records {change} WHERE id = ?", claim.id)
    assert verify(run="case-1").verdict == "incomplete"
    assert is_counted() if way == "counted" else exits(tmp_path, home) == (3, 3, 3)


def test_a_chain_made_to_look_untrusted_hides_no_loss(claim, home):
    unknown = 'sealed = replace(sealed, \'"key":"\', \'"key":"0\')'
    sql(home, f"UPDATE records SET {unknown} WHERE chain = ? AND seq = 0", claim.record.chain)
    sql(home, "DELETE FROM records WHERE id = ?", claim.id)
    assert causes(verify(run="case-1")) == ["claim_may_be_lost"]


async def test_another_hosts_chains_are_no_doubt(way, claim, home, tmp_path):
    await refund("theirs", home=tmp_path / "other")
    for _, record, _ in stored(tmp_path / "other"):
        row = record.chain, record.seq, record.lane, record.sealed
        sql(home, "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, NULL)", *row)
    assert causes(verify()) == ["untrusted_key"]
    assert exits(tmp_path, home) == (0, 0, 0)


async def test_a_crash_casts_doubt_on_earlier_runs_until_acknowledged(way, claim, home, tmp_path):
    with writer_in_a_tool():
        assert exits(tmp_path, home) == (0, 0, 0)
    await refund("later")
    assert exits(tmp_path, home) == exits(tmp_path, home, "done") == (3, 3, 3)
    assert exits(tmp_path, home, "later") == (0, 0, 0)
    succeed("acknowledge")
    assert exits(tmp_path, home) == exits(tmp_path, home, "done") == (0, 0, 0)
    assert is_counted() == (way == "counted")


async def test_what_was_archived_is_no_loss_and_hides_none(way, claim, home, tmp_path):
    succeed("archive", "--before", "0s", "-o", tmp_path / "old")
    await refund("new", "newer")
    await observe("newer")
    assert exits(tmp_path, home, "new") == (0, 0, 0)
    assert is_counted("new") == (way == "counted")
    sql(home, "DELETE FROM records WHERE id = ?", stored()[-2].id)
    assert exits(tmp_path, home, "new") == (3, 3, 3)
