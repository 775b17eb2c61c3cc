"""Tells a key's back end that a generation has ended, signed as Standard Webhooks prescribes."""

import asyncio
import base64
import hashlib
import hmac
import json
import logging
import random
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import aiohttp
from pydantic_core import to_json
from yarl import URL

from tokenwire.bus import keys
from tokenwire.bus.accounts.webhooks import PendingWebhook
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.server.failures import carrying_on
from tokenwire.logs import about
from tokenwire.protocol import outcome_of
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.access.policy import Webhook

_POLL_INTERVAL = 0.25
_AT_ONCE = 16  # for each key, so that a receiver that hangs holds up only its own
_ANSWER_SECONDS = 10
_LONGEST_WAIT = 60

log = logging.getLogger(__name__)


class WebhookSender:
    """Posts the webhooks that are due. Every gateway has one, and Redis shares the work out."""

    def __init__(self, bus: GatewayBus, authenticator: Authenticator) -> None:
        self._bus = bus
        self._authenticator = authenticator
        self._sending: defaultdict[str, set[str]] = defaultdict(set)  # names, by key
        self._room_made = asyncio.Event()

    async def send_forever(self) -> None:
        client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # one key's receiver must not set another's
            trust_env=True,
        )
        async with client, asyncio.TaskGroup() as group:
            while True:
                self._room_made.clear()
                receivers = self._authenticator.webhooks
                for hook in await self._take(list(receivers)):
                    self._sending[hook.key].add(hook.name)
                    group.create_task(self._deliver(client, receivers[hook.key], hook))
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_INTERVAL):
                        await self._room_made.wait()

    async def _take(self, names: list[str]) -> list[PendingWebhook]:
        sending = {key: self._sending[key] for key in names}
        with carrying_on("taking webhooks"):
            return await self._bus.take_webhooks(sending, _AT_ONCE) if names else []
        return []

    async def _deliver(
        self, client: aiohttp.ClientSession, receiver: Webhook, hook: PendingWebhook
    ) -> None:
        failure: str | None = "this gateway can't read it"  # a newer one may
        with carrying_on("a webhook"):
            failure = await _post(client, receiver, _event(hook))
        self._sending[hook.key].discard(hook.name)
        wait = min(2**hook.failures, _LONGEST_WAIT) * random.uniform(0.75, 1)
        with carrying_on("settling a webhook"):  # then it is sent again
            outcome = await self._bus.settle_webhook(hook, failure is None, wait)
            line = about(keys.id_of(hook.name).split()[0], key=hook.key, reason=failure)
            if outcome == "dropped":
                log.error("webhook given up", extra=line)
            elif outcome == "failed" and hook.failures == 0:
                log.warning("webhook failed, and will be tried again", extra=line)
        self._room_made.set()


def _event(hook: PendingWebhook) -> dict[str, Any]:
    end = json.loads(hook.about)
    data = {"id": end["id"], "subject": end.get("subject")}
    if end["kind"] == "response":
        kind = f"response.{outcome_of(end['finish_reason'])}"
    else:
        kind = "generation.finished"
        data |= {
            **json.loads(end["repeated"]),
            "model": end["model"],
            "finish_reason": end["finish_reason"],
            "error": json.loads(end.get("error", "null")),
            "usage": {f"{name}_tokens": count for name, count in end["usage"].items()},
        }
    id = "evt_" + hashlib.sha256(hook.name.encode()).hexdigest()[:32]
    return {"id": id, "object": "event", "type": kind, "created_at": end["time"], "data": data}


async def _post(
    client: aiohttp.ClientSession, receiver: Webhook, event: dict[str, Any]
) -> str | None:
    """Why the receiver didn't take the event, if it didn't. The URL may hold a secret."""
    body, timestamp = to_json(event), str(int(time.time()))
    signed = f"{event['id']}.{timestamp}.".encode() + body
    signature = hmac.digest(receiver.secret, signed, "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": event["id"],
        "webhook-timestamp": timestamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    try:
        url = URL(str(receiver.url), encoded=True)  # decoding a %2F would spoil a signed URL
        async with client.post(url, data=body, headers=headers, allow_redirects=False) as answer:
            return None if 200 <= answer.status < 300 else f"status {answer.status}"
    except Exception as error:  # whatever one receiver causes must not end the gateway
        return type(error).__name__
