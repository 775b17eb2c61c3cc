"""A task on a worker that generates: count a prompt, or hand a reply to the engine and wait."""

import json
from concurrent.futures import wait
from contextlib import nullcontext

from tokenwire.bus.messages import Claim, Update
from tokenwire.bus.server.failures import Outage
from tokenwire.errors import TokenwireError
from tokenwire.jobs import Job, lane_of
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.engine.outbox import Outbox
from tokenwire_workers.service.attempts import Attempts, Summary, reading
from tokenwire_workers.service.preparation import PreparationThreads, prepare_with_pinned_options
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext

_TRIAL_INTERVAL = 0.1  # at which one that is isolated is looked at for its next token
_POLL_INTERVAL = 0.5  # of a claim that waits to be prepared


class GenerationAttempts(Attempts[Claim]):
    model: ServedModel
    engine: Engine

    def __post_init__(self) -> None:
        super().__post_init__()
        self._threads = PreparationThreads()
        self._refused: dict[str, int] = {}  # by fence: tokens that came too late for the log
        self.engine = Engine(self.model.decoder, self._publish, self.model.is_sound, overlap=True)
        self.engine.start(self.model.select_device)

    def update_info(self) -> None:
        info, decoder = self.info, self.model.decoder
        info.pages_used, info.pages = decoder.page_use
        info.tokens_computed, info.available = decoder.tokens_computed, decoder.available
        info.drafts_run, info.drafts_accepted = decoder.proposals_run, decoder.proposals_accepted

    def _is_available(self) -> bool:
        return self.model.decoder.available

    def _claim(self, job: Job, address: str, fence: str) -> Claim | None:
        with self._threads.gate(address):
            return self.bus.claim(address, fence, lane_of(self.info.id, job), self.info.weights)

    def _free_slot(self, job: Job, address: str, fence: str) -> bool:
        self._refused.pop(fence, None)
        with Outage("placement"):  # the next heartbeat places too
            tasks, preempted = self.bus.place(lane_of(self.info.model, job), address, fence)
            self.send(tasks)
            return preempted
        return False

    def _attempt(self, claim: Claim) -> Summary:
        outbox = Outbox(claim)  # for what must be said without a `Generation`
        try:
            return (self._count if claim.job == "count" else self._continue)(claim, outbox)
        except TokenwireError as error:
            outbox.fail(error)
            return self._tell(outbox.take())
        except NeedsLargerContext as need:
            outbox.record(min_context=need.context)
            return self._tell(outbox.take() | {"release": True})

    def _count(self, claim: Claim, outbox: Outbox) -> Summary:
        with reading(claim.address):
            outbox.record(prompt_tokens=self.model.count(claim))
        outbox.finish("max_length")
        return self._tell(outbox.take())

    def _continue(self, claim: Claim, outbox: Outbox) -> Summary:
        with self._isolation if claim.needs_isolation else nullcontext():  # up to its next token
            if claim.needs_isolation:
                outbox.record(on_trial=1)
                self._publish([outbox.take()])
            preparing = self._threads.submit(self._prepare, claim)
            while not wait([preparing], _POLL_INTERVAL).done:
                # It must hear of a stop, and of being preempted, like one that runs.
                update = outbox.take()
                if self.info.draining and preparing.cancel():
                    update["release"] = True
                (outcome,) = self._publish([update])
                if outcome != "running":
                    preparing.cancel()
                    return {"outcome": outcome}
            generation = preparing.result()
            (outcome,) = self._publish([generation.take_update()])
            replayed = len(generation.token_ids)
            ending = self.engine.submit(generation) if outcome == "running" else None
            if claim.needs_isolation and ending:
                while len(generation.token_ids) == replayed and not ending.done():
                    wait([ending], _TRIAL_INTERVAL)
        outcome = ending.result() if ending else outcome
        dropped = generation.outbox.take()["tokens"]  # computed while its end was on the way
        dropped += self._refused.get(claim.fence, 0)
        return {
            "outcome": outcome,
            "prompt_tokens": len(generation.prompt_ids) + generation.inherited,
            "completion_tokens": generation.new_tokens - dropped,
        }

    def _prepare(self, claim: Claim) -> Generation:
        with reading(claim.address):
            return prepare_with_pinned_options(self.model, claim)

    def _tell(self, last: Update) -> Summary:
        return {"outcome": self._publish([last])[0]}

    def _publish(self, updates: list[Update]) -> list[str]:
        for update in updates:
            if "error" in update:
                self._errors[update["fence"]] = json.loads(update["error"])["code"]
        outcomes = self._retry(lambda: self.bus.append(updates)) or ["lost"] * len(updates)
        for update, outcome in zip(updates, outcomes, strict=True):
            if outcome == "lost":
                self._refused[update["fence"]] = update["tokens"]
        return outcomes
