"""The two kinds of failure that are told to a person instead of traced."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SETUP_EXIT_CODE = 2


class TokenwireError(Exception):
    """A refused command or a failed generation. `code` is one of the protocol's error codes."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "TokenwireError":
        optional = {name: fields.get(name) for name in ("param", "retry_after")}
        return TokenwireError(fields["code"], fields["message"], **optional)

    def fields(self) -> dict[str, str | float]:
        """The error as it goes on the wire."""
        values = {name: getattr(self, name) for name in ("code", "message", "param", "retry_after")}
        return {name: value for name, value in values.items() if value is not None}


class TooManyOpen(TokenwireError):
    """A refusal that lasts until one of the caller's open generations ends."""

    def __init__(self, message: str) -> None:
        super().__init__("rate_limited", message, retry_after=1)


def invalid(message: str, param: str | None = None) -> TokenwireError:
    return TokenwireError("invalid_request", message, param=param)


def unavailable(reason: str) -> TokenwireError:
    return TokenwireError("unavailable", f"{reason}; try again shortly", retry_after=1)


class SetupError(Exception):
    """A process can't start until its operator changes something."""


@contextmanager
def exit_on_setup_error() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        print("tokenwire:", *str(error).split(), file=sys.stderr)
        sys.exit(SETUP_EXIT_CODE)
