"""Reads requests' images off the engine's thread, and each only once for its key."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import torch

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.bus.server.failures import persist
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire.recent import Recent
from tokenwire_workers.batch import ImageTokens
from tokenwire_workers.vision.pictures import decode

if TYPE_CHECKING:  # a model that reads only text needs none of the processors
    from tokenwire_workers.vision.tower import Processed, Tower

_MOST_TOKENS = 2**20  # about 50 MB
_MOST_PIXEL_BYTES = 2**28  # they are kept from when a prompt is measured until it is computed
_MOST_FEATURE_BYTES = 2**29
_DECODES_AT_ONCE = 2  # each may take a gigabyte

log = logging.getLogger(__name__)


class ImageReader:
    """The tower has one thread, on which images take turns a tile at a time."""

    def __init__(self, tower: Tower, outage_timeout: float) -> None:
        self.token, self.token_id, self.spelling = tower.token, tower.token_id, tower.spelling
        self.tower = tower
        self._outage_timeout = outage_timeout
        self._tokens = Recent[ImageTokens](_MOST_TOKENS, lambda tokens: 8 + len(tokens.ids))
        self._pixels: Recent[Processed] = Recent(
            _MOST_PIXEL_BYTES, lambda both: sum(t.nbytes for tile in both[1] for t in tile.values())
        )
        self._features = Recent[torch.Tensor](_MOST_FEATURE_BYTES, lambda rows: rows.nbytes)
        self._decodes = threading.Semaphore(_DECODES_AT_ONCE)
        self._thread = ThreadPoolExecutor(1, "tower", tower.select_device)
        # A thread keeps the count that it first asks for, so this one has all the cores even
        # after a back end has taken torch's away.
        self._thread.submit(torch.get_num_threads).result()

    def measure(self, claim: Claim, digest: str) -> ImageTokens:
        """It blocks, to decode an image that is new."""
        return self._tokens.get(_key(claim, digest), lambda: self._measure(claim, digest))

    def encode(self, claim: Claim, digest: str) -> Future[torch.Tensor]:
        """To cancel the future ends the work after the tile in hand."""
        result: Future[torch.Tensor] = Future()
        if (known := self._features.find(_key(claim, digest))) is not None:
            result.set_result(known)
        else:
            self._thread.submit(self._advance, self._encode(claim, digest), result, claim)
        return result

    def _advance(
        self, work: Iterator[torch.Tensor | None], result: Future[torch.Tensor], claim: Claim
    ) -> None:
        if result.cancelled():
            return
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                features = next(work)
            except TokenwireError as error:
                result.set_exception(error)
            except Exception as error:
                log.exception("the tower failed", extra=about(keys.id_of(claim.address)))
                reason = f"the model failed on an image with {type(error).__name__}"
                result.set_exception(TokenwireError("engine_error", reason))
            else:
                if features is None:
                    self._thread.submit(self._advance, work, result, claim)
                else:
                    result.set_result(features)

    def _encode(self, claim: Claim, digest: str) -> Iterator[torch.Tensor | None]:
        """Pauses between tiles. Each is cached, for other choices that want it at the same time."""
        key, done = _key(claim, digest), []
        *tiles, last = self._process(claim, digest)[1]
        for index, pixels in enumerate(tiles):
            done.append(self._features.get((key, index), partial(self.tower.encode, pixels)))
            yield None
        yield self._features.get(key, lambda: torch.cat([*done, self.tower.encode(last)]))

    def _measure(self, claim: Claim, digest: str) -> ImageTokens:
        try:
            return self._process(claim, digest)[0]
        except ValueError as error:  # also a processor's, for a shape that it can't resize
            about_it = about(keys.id_of(claim.address))
            log.warning("an image can't be read: %s", str(error)[:200], extra=about_it)
            return ImageTokens([], [])

    def _process(self, claim: Claim, digest: str) -> Processed:
        return self._pixels.get(_key(claim, digest), lambda: self._decode(claim, digest))

    def _decode(self, claim: Claim, digest: str) -> Processed:
        with self._decodes:
            data = persist(lambda: claim.read_image(digest), self._outage_timeout, lambda: True)
            if data is None:
                raise TokenwireError("stream_lost", "an image could not be read from Redis")
            return self.tower.process(decode(data))


def _key(claim: Claim, digest: str) -> tuple[str, str]:
    """No key may learn, from how quick an answer is, what another has sent."""
    return keys.tenant_of(claim.address), digest
