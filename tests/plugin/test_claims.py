import asyncio

import pytest

from loopgrid_otel import (
    AmbiguousRunError,
    ClaimConflictError,
    CoreError,
    LoopGridADKPlugin,
    UnknownRunError,
    verify,
)
from tests.support import ALLOWED, BLOCKED, NEEDS_APPROVAL, Shop, call, kinds, python, records


def claim_elsewhere(expression):
    script = (
        "import asyncio\nfrom loopgrid_otel import LoopGridADKPlugin\n"
        f"asyncio.run(LoopGridADKPlugin().{expression})"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def plugin():
    return LoopGridADKPlugin()


async def test_claims_come_after_the_end_and_from_another_process(plugin):
    shop = Shop(plugin)
    await shop.run("case-1")
    action = await plugin.record_action_executed("case-1", {"ref": "re_1"}, actor_id="payments")
    await shop.runner.close()
    claim_elsewhere("observe_outcome('case-1', {'status': 'refunded'})")

    assert action["loopgrid.kind"] == "tool_executed"
    assert kinds()[-3:] == ["run_ended", "tool_executed", "outcome_observed"]
    report = verify()
    assert (report.verdict, report.chains, report.runs) == ("valid", 2, 1)


async def test_a_tool_can_claim_for_its_own_run(plugin):
    async def refund(amount: int, tool_context) -> dict:
        """Refund an amount."""
        await plugin.record_action_executed(tool_context.invocation_id, {"amount": amount})
        return {"counted": plugin.snapshot_for(tool_context.invocation_id).model_turns}

    events = await Shop(plugin, tools=[refund]).run()

    assert kinds()[2:5] == ["tool_requested", "tool_executed", "tool_result"]
    assert events[1].get_function_responses()[0].response == {"counted": 1}
    assert verify(run=events[0].invocation_id).verdict == "valid"


@pytest.mark.parametrize("fail_open", [False, True])
async def test_an_unknown_run_is_an_error_that_harms_no_other_claim(fail_open):
    plugin = LoopGridADKPlugin(fail_open=fail_open)
    await Shop(plugin).run("case-1")
    wrong, right = await asyncio.gather(
        plugin.observe_outcome("case-2", "lost"),
        plugin.observe_outcome("case-1", "kept"),
        return_exceptions=True,
    )

    assert isinstance(wrong, UnknownRunError)
    assert isinstance(wrong, KeyError)
    assert right["loopgrid.run"] == "case-1"
    assert len(records("outcome_observed")) == 1
    assert verify().verdict == "valid"


async def test_an_id_in_two_sessions_is_two_runs(plugin):
    shop = Shop(plugin)
    await shop.run("case-1")
    await shop.run("case-1")
    refs = [fields["ref"] for fields in records("run_started")]

    with pytest.raises(AmbiguousRunError, match=refs[1]):
        await plugin.observe_outcome("case-1", "which?")
    await plugin.observe_outcome(refs[1], "this one")
    assert [fields["ref"] for fields in records("outcome_observed")] == [refs[1]]


@pytest.mark.parametrize("run_id", ["../x", "a\nb\\", "\ud800", "é" * 5000, "'; DROP TABLE runs"])
async def test_any_text_is_a_run_id(plugin, run_id):
    await Shop(plugin).run(plugin.bind_run(run_id, policy=ALLOWED))
    await plugin.observe_outcome(run_id, "done")

    with pytest.raises(UnknownRunError):
        await plugin.observe_outcome(run_id + "2", "done")
    assert verify(run=run_id).verdict == "valid"


async def test_a_repeated_idempotency_key_records_once(plugin):
    await Shop(plugin).run("case-1")
    same = [{"a": 1, "b": 2}, {"b": 2, "a": 1}] * 5
    answers = await asyncio.gather(
        *(plugin.observe_outcome("case-1", value, idempotency_key="hook-7") for value in same)
    )
    claim_elsewhere("observe_outcome('case-1', {'a': 1, 'b': 2}, idempotency_key='hook-7')")

    assert all(answer == answers[0] for answer in answers)
    with pytest.raises(ClaimConflictError, match="different value"):
        await plugin.observe_outcome("case-1", {"a": 1, "b": 3}, idempotency_key="hook-7")
    with pytest.raises(ClaimConflictError, match="different value"):
        await plugin.record_action_executed("case-1", same[0], idempotency_key="hook-7")
    assert kinds().count("outcome_observed") == 1


async def test_without_a_key_each_claim_is_recorded(plugin):
    await Shop(plugin).run("case-1")
    await asyncio.gather(*(plugin.record_fact("case-1", "step", 1) for _ in range(300)))

    assert [fields["name"] for fields in records("fact_recorded")] == ["step"] * 300
    assert verify().verdict == "valid"


@pytest.mark.parametrize(
    ("policy", "reason"), [(BLOCKED, "POLICY_BLOCKED"), (NEEDS_APPROVAL, "APPROVAL_REQUIRED")]
)
async def test_a_held_run_runs_no_tool(plugin, policy, reason):
    shop = Shop(plugin)
    events = await shop.run(plugin.bind_run("case-1", policy=policy))

    assert shop.refunds == []
    assert reason in events[1].get_function_responses()[0].response["error"]
    assert records("tool_denied")[0]["reason"] == reason
    assert "tool_result" not in kinds()


@pytest.mark.parametrize(("action", "refunds"), [("approve", [25]), ("reject", [])])
async def test_a_review_from_another_process_decides_the_next_call(plugin, action, refunds):
    def review(**_):
        claim_elsewhere(f"review_run('case-1', {action!r}, 'duty manager', 'checked')")

    async def stored_then_reviewed(**_):
        await plugin.flush()
        review()

    shop = Shop(plugin, before_agent_callback=stored_then_reviewed)
    await shop.run(plugin.bind_run("case-1", policy=NEEDS_APPROVAL))

    assert shop.refunds == refunds
    with pytest.raises(ClaimConflictError, match="already"):
        await plugin.review_run("case-1", "approve", "someone else")
    assert verify().verdict == "valid"


async def test_a_review_needs_a_policy_that_asks_for_one(plugin):
    await Shop(plugin).run(plugin.bind_run("case-1", policy=BLOCKED))

    with pytest.raises(ClaimConflictError, match="does not ask"):
        await plugin.review_run("case-1", "approve", "duty manager")
    assert records("human_reviewed") == []


async def test_a_later_policy_tightens_and_never_loosens(plugin):
    done = []

    async def refund(amount: int) -> dict:
        """Refund an amount."""
        done.append(amount)
        await plugin.record_policy("case-1", BLOCKED)
        with pytest.raises(ClaimConflictError, match="cannot loosen"):
            await plugin.record_policy("case-1", ALLOWED)
        return {}

    steps = [call("refund", amount=1), call("refund", amount=2), "Done."]
    await Shop(plugin, steps=steps, tools=[refund]).run(plugin.bind_run("case-1", policy=ALLOWED))

    assert done == [1]
    assert [f["verdict"] for f in records("policy_evaluated")] == ["auto_allowed", "blocked"]


async def test_snapshots_outlast_the_plugin(plugin):
    assert plugin.snapshot_for("case-1") is None
    await Shop(plugin).run("case-1")
    snapshot = LoopGridADKPlugin().snapshot_for("case-1")

    assert (snapshot.model_turns, snapshot.event_count) == (2, 3)
    assert snapshot.framework_completed
    assert snapshot.last_tool_result_sha256 == records("tool_result")[0]["commit.result"]
    assert snapshot.final_agent_result_sha256 == records("run_ended")[0]["commit.answer"]
    assert plugin.decision_id_for("case-1") is None
    with pytest.raises(CoreError, match="No Core is configured"):
        await plugin.get_decision("case-1")


async def test_closing_ends_the_chain_and_leaves_the_plugin_usable(plugin, home):
    await plugin.close()
    assert not home.exists()
    for _ in range(2):
        shop = Shop(plugin)
        await shop.run()
        await shop.runner.close()
        await plugin.close()

    assert len(records("chain_ended")) == 2
    report = verify()
    assert (report.verdict, report.notes) == ("valid", [])


@pytest.mark.parametrize("sessions", [1, 2])
async def test_a_blocked_request_that_arrives_twice_is_blocked_twice(plugin, sessions):
    shop = Shop(plugin)
    each = [await shop.session() for _ in range(sessions)] * (2 // sessions)

    async def handle(session):
        await shop.run(plugin.bind_run("case-1", policy=BLOCKED), session=session)

    await asyncio.gather(*map(handle, each))

    assert shop.refunds == []
    assert len(records("run_started")) == sessions
    assert verify().verdict == "valid"


@pytest.mark.parametrize("policy", [None, ALLOWED, NEEDS_APPROVAL])
@pytest.mark.parametrize(("amount", "refunds"), [(5, [25]), (5000, [])])
async def test_an_approval_is_for_the_action_that_was_proposed(plugin, policy, amount, refunds):
    shop = Shop(plugin, steps=[call("refund", amount=25), call("refund", amount=25), "Done."])
    session = await shop.session()
    plugin.bind_run("case-1", policy=NEEDS_APPROVAL, proposed_action={"amount": 5})
    await shop.run("case-1", session=session)
    await plugin.review_run("case-1", "approve", "duty manager")
    shop.runner.agent.model.steps = ["", "", call("refund", amount=25), "Done."]
    plugin.bind_run("case-1", policy=policy, proposed_action={"amount": amount})
    await shop.run("case-1", session=session)

    assert shop.refunds == refunds
    assert len(records("tool_requested")) == 3


async def test_an_async_observer_can_claim_while_the_model_is_slow():
    claimed = asyncio.Event()

    async def observer(record):
        if record["loopgrid.kind"] == "run_started":
            await plugin.record_fact("case-1", "seen", True)
            claimed.set()

    async def slow(**_):
        await asyncio.wait_for(claimed.wait(), 30)

    plugin = LoopGridADKPlugin(on_record=observer)
    await Shop(plugin, before_model_callback=slow).run("case-1")

    assert kinds()[:2] == ["run_started", "fact_recorded"]


async def test_a_forgotten_invocation_id_is_pointed_out_once(caplog):
    shop = Shop(plugin := LoopGridADKPlugin())
    await shop.run()
    await shop.run(plugin.bind_run("taken", policy=ALLOWED))
    assert "invocation_id" not in caplog.text
    plugin.bind_run("forgotten", policy=BLOCKED)
    await shop.run()
    await shop.run()
    assert caplog.text.count("pass the result of bind_run as invocation_id") == 1
