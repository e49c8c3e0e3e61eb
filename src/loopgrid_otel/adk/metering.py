"""Prices model calls, and finds the session that pays for them."""

import logging
from decimal import Decimal
from functools import partial
from itertools import accumulate

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools._forwarding_artifact_service import ForwardingArtifactService
from google.genai import types

from loopgrid_otel.adk.messages import encode_message
from loopgrid_otel.ledger.controls import Account
from loopgrid_otel.policy import PolicySet, TokenUsage, UnknownPriceError
from loopgrid_otel.waiting import off_loop

_MAX_REMEMBERED = 50_000
_BYTES_PER_TOKEN = 3  # English has about four, so an estimate errs toward stopping early
_TOKENS_PER_FILE = 1000

logger = logging.getLogger("loopgrid_otel")


def outermost(context: InvocationContext) -> InvocationContext:
    """An AgentTool runs its agent in a throwaway session, which forwards only its artifacts."""
    while isinstance(context.artifact_service, ForwardingArtifactService):
        context = context.artifact_service.tool_context._invocation_context
    return context


def account_of(context: InvocationContext, keeper: str) -> Account:
    session = outermost(context).session
    return Account(session.id, session.user_id, session.app_name, keeper)


def author_of(context: InvocationContext, event: Event) -> BaseAgent | None:
    agent = context.agent
    return agent.root_agent.find_agent(event.author) if isinstance(agent, BaseAgent) else None


def model_of(context: InvocationContext, event: Event) -> str:
    """Events do not say which model was asked, so this is their author's."""
    agent = author_of(context, event)
    while agent and not getattr(agent, "model", None):
        agent = agent.parent_agent
    model = getattr(agent, "model", None)
    return str(getattr(model, "model", model) or event.model_version or "unknown")


def tokens_in_request(request: LlmRequest) -> int:
    preamble = encode_message([request.config.system_instruction, request.config.tools])
    return len(preamble) // _BYTES_PER_TOKEN + sum(map(_tokens_in, request.contents))


def _tokens_in(content: types.Content | None) -> int:
    return sum(
        _TOKENS_PER_FILE
        if part.inline_data or part.file_data
        else len(encode_message(part)) // _BYTES_PER_TOKEN
        for part in (content and content.parts) or ()
    )


def _is_from_a_model(context: InvocationContext, event: Event) -> bool:
    is_answer = event.content and event.content.role == "model"
    return bool(is_answer) and isinstance(author_of(context, event), LlmAgent)


class Meter:
    def __init__(self, policies: PolicySet) -> None:
        self._policies = policies
        self._is_priced: dict[str, bool] = {}
        self._counted: set[str] = set()
        self._has_warned = False

    async def can_price(self, model: str) -> bool:
        """Raises `UnknownPriceError` under a cost limit. A first look-up is slow."""
        if model not in self._is_priced:
            try:
                await off_loop(partial(self._policies.model_cost, model, TokenUsage()))
                self._is_priced[model] = True
            except UnknownPriceError:
                if self._policies.budget is not None:
                    raise
                self._is_priced[model] = False
        return self._is_priced[model]

    async def cost(self, model: str, response: LlmResponse) -> Decimal | None:
        """None is unknown."""
        counts = response.usage_metadata
        usage = counts and TokenUsage.from_counts(
            prompt=counts.prompt_token_count,
            tool_use_prompt=counts.tool_use_prompt_token_count,
            cached=counts.cached_content_token_count,
            cache_creation=getattr(response, "cache_creation_token_count", None),
            candidates=counts.candidates_token_count,
            thoughts=counts.thoughts_token_count,
            total=counts.total_token_count,
        )
        if not usage or not await self.can_price(model):
            return None
        return self._policies.model_cost(model, usage)

    async def estimate(self, model: str, given_tokens: int, made: types.Content | None) -> Decimal:
        """For a budget, when a model reports no counts. It must not run for free."""
        await self.can_price(model)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The model %r reports no token counts, so they are estimated.", model)
        usage = TokenUsage(input=given_tokens, output=_tokens_in(made))
        return self._policies.model_cost(model, usage)

    async def uncounted(self, context: InvocationContext) -> dict[str, Decimal]:
        """By event id, the session's model calls that this process has not yet charged."""
        events = [event for event in context.session.events if not event.partial]
        reporting = {event.author for event in events if event.usage_metadata}
        history: list[int] = []
        costs = {}
        for position, event in enumerate(events):
            if event.id in self._counted:
                continue
            if event.usage_metadata:
                costs[event.id] = await self.cost(model_of(context, event), event) or Decimal(0)
            elif event.author not in reporting and _is_from_a_model(context, event):
                history = history or [0, *accumulate(_tokens_in(each.content) for each in events)]
                model = model_of(context, event)
                costs[event.id] = await self.estimate(model, history[position], event.content)
        return costs

    def count(self, costs: dict[str, Decimal]) -> Decimal:
        """Remember these events, and return the cost of those that were new."""
        new = costs.keys() - self._counted
        if len(self._counted) > _MAX_REMEMBERED:  # the ledger still charges each one once
            self._counted.clear()
        self._counted |= new
        return sum((costs[event] for event in new), Decimal(0))
