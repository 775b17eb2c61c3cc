"""Serves the JavaScript client and the playground. Neither needs a key."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Request, Response

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".ts": "text/plain",
}
# Trusted Types make any use of innerHTML throw, so a reply can't become markup even by mistake.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_PLAYGROUND = {"content-security-policy": _POLICY, "referrer-policy": "no-referrer"}
_ANY_ORIGIN = {"access-control-allow-origin": "*", "cross-origin-resource-policy": "cross-origin"}

router = APIRouter(include_in_schema=False)


def _serve(route: str, file: Path, own_headers: dict[str, str]) -> None:
    body = file.read_bytes()
    etag = f'"{hashlib.sha256(body).hexdigest()[:16]}"'
    # Checked on every load, so that an upgrade never mixes old and new modules.
    headers = {"etag": etag, "cache-control": "no-cache", "x-content-type-options": "nosniff"}
    headers |= own_headers

    @router.api_route(route, methods=["GET", "HEAD"])
    async def send(request: Request) -> Response:
        if etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(body, headers=headers, media_type=_MEDIA_TYPES[file.suffix])


_serve("/", _STATIC / "index.html", _PLAYGROUND)
for _name in ("tokenwire.js", "tokenwire.d.ts"):
    _serve(f"/{_name}", _STATIC / _name, _ANY_ORIGIN)
for _file in (_STATIC / "playground").glob("[!.]*"):
    if _file.suffix in _MEDIA_TYPES:
        _serve(f"/playground/{_file.name}", _file, _PLAYGROUND)
