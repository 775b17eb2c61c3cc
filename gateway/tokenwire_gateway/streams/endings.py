"""What a finish reason means to those who know only a few kinds of end."""

from typing import Literal

# A limit ended the reply, and not the model.
CUT_SHORT = frozenset({"max_length", "max_nfe", "repetition"})

ResponseStatus = Literal["completed", "incomplete", "failed", "cancelled"]


def response_status(finish_reason: str) -> ResponseStatus:
    """The last status of one of OpenAI's Responses, on its routes and in its webhook."""
    if finish_reason in ("eos_token", "stop_sequence"):
        return "completed"
    if finish_reason in CUT_SHORT:
        return "incomplete"
    return "cancelled" if finish_reason == "user_stopped" else "failed"
