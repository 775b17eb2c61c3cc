"""Images in a prompt: marks in its text, and then the tokens that take their place."""

import re
import secrets
from collections.abc import Iterable
from functools import partial
from typing import Protocol

from tokenwire.bus.messages import Claim
from tokenwire.content import Image, Part
from tokenwire.errors import TokenwireError, invalid
from tokenwire_workers.batch import ImageTokens, PlacedImage
from tokenwire_workers.text.prompting.tokenizing import BoundedTokenizer

_SECRET = secrets.token_hex(16)  # so that nobody can type a mark
IMAGE_MARK = re.compile(_SECRET + "([0-9a-f]{64})")
_NOTE = "[An image was left out: it can't be read.]"


class ImageModel(Protocol):
    """What a prompt must know of a model that reads images."""

    token: str  # the placeholder, which a template writes once for each image
    token_id: int
    spelling: str  # all that stands for an image, where the template takes only text

    def measure(self, claim: Claim, digest: str) -> ImageTokens:
        """With no ids, if the image can't be read."""


def marked(parts: Iterable[Part]) -> str:
    """As one text, which can be reworded to fit a template like any other."""
    return "".join([_SECRET + p.digest if isinstance(p, Image) else p.text for p in parts])


class PromptImages:
    """The images of one claim. `digests` are always those of a prompt, in its order."""

    def __init__(self, model: ImageModel, claim: Claim, tokenizer: BoundedTokenizer) -> None:
        self._placeholder = model.token_id
        self._measure = partial(model.measure, claim)
        self._messages = claim.request.messages or []
        self._tokenizer = tokenizer

    def expand(self, ids: list[int], digests: list[str], most: float) -> list[int] | None:
        """None once there are over `most` ids, which spares decoding the older images."""
        places = [at for at, token in enumerate(ids) if token == self._placeholder]
        if len(places) != len(digests):
            reason = f"the chat template shows {len(places)} of the {len(digests)} images"
            raise invalid(f"messages: {reason}", "messages")
        expanded = list(ids)
        for at, digest in zip(reversed(places), reversed(digests), strict=True):
            if len(expanded) > most:
                return None
            expanded[at : at + 1] = self._measure(digest).ids or self._note(digest)
        return expanded

    def held_by(self, ids: list[int], digests: list[str]) -> bool:
        """Whether `ids` have placeholders enough for all of these."""
        spare = ids.count(self._placeholder)
        return all((spare := spare - len(self._measure(d).rows)) >= 0 for d in reversed(digests))

    def place(self, ids: list[int], digests: list[str]) -> tuple[PlacedImage, ...]:
        """The ids may be another worker's, which must have processed the images alike."""
        placed, end = [], 0
        for digest in digests:
            if (tokens := self._measure(digest)).rows:
                start = ids.index(self._placeholder, end) - tokens.rows[0]
                end = start + len(tokens.ids)
                if ids[start:end] == tokens.ids:
                    placed.append(PlacedImage(digest, start, tokens))
        if sum(len(image.tokens.rows) for image in placed) != ids.count(self._placeholder):
            reason = "this worker processes images unlike the one that began the reply"
            raise TokenwireError("engine_error", reason)
        return tuple(placed)

    def _note(self, digest: str) -> list[int]:
        """Clients send a history again and again, so only the newest message is refused."""
        *earlier, newest = self._messages
        if newest.role == "user" and Image(digest) in newest.parts:
            place = f"messages.{len(earlier)}.content.{newest.parts.index(Image(digest))}"
            raise invalid(f"{place}: the image is damaged, or can't be resized", "messages")
        return self._tokenizer.encode_in_windows(_NOTE, special_tokens=False)
