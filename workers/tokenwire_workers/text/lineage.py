"""What a reply's record keeps of its prompt, so that a later request can continue it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from tokenwire.bus.messages import Claim
from tokenwire.errors import TokenwireError, invalid


@dataclass(frozen=True)
class Lineage:
    """Holds none of the prompt's text."""

    prompt: str  # a digest
    vocabulary: str  # a digest
    format: str
    seed: int | None
    # These two decide where `truncation` cuts.
    context: int
    max_tokens: int | None

    @classmethod
    def inherited_by(cls, claim: Claim) -> "Lineage | None":
        recorded = claim.origin and claim.origin.lineage
        return cls(**json.loads(recorded)) if recorded else None

    def encode(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def cannot_continue(reason: str) -> TokenwireError:
    return invalid(f"continue_from: {reason}", "continue_from")
