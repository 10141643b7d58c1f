"""Keeps other sites out: a page from elsewhere can neither call this server, read it, nor frame it."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")
"""Any port, so that the page works through an SSH tunnel."""
_HEADERS = {
    # Plotly writes its styles into the page.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _is_own(headers: Headers) -> bool:
    host = headers.get("host", "")
    return bool(_OWN_HOST.fullmatch(host)) and headers.get("origin", f"http://{host}") == f"http://{host}"


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and not _is_own(Headers(scope=scope)):
            app = PlainTextResponse("hwbed explore answers only its own page, at 127.0.0.1.", 403)
        await app(scope, receive, with_headers)
