"""Failures, as OpenAI's clients expect them."""

from starlette.responses import Response

from tokenwire.errors import TokenwireError
from tokenwire_gateway.api import sse
from tokenwire_gateway.web import errors


class OpenAIErrors:
    """The part of a translator that reports a failure, alike on every OpenAI route."""

    def error_frame(self, error: TokenwireError) -> bytes:
        return sse.json_frame(errors.error_body(error))

    def error_response(self, error: TokenwireError) -> Response:
        return errors.error_response(error)
