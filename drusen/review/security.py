"""The checks that every request passes before it reaches the study."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# With any port, since SSH may forward another. A rebound DNS name is none of these.
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
MAX_BODY_BYTES = 512 * 1024
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "connect-src 'self'; img-src 'self' data:; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class TokenMiddleware:
    """Refuses a request without the `token` query parameter, or from another origin.

    The token is no cookie, because a browser sends a host's cookies to all of its ports.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        reason = None if scope["type"] == "lifespan" else self._get_refusal(HTTPConnection(scope))
        app = PlainTextResponse(reason, status_code=403) if reason else self.app
        await app(scope, receive, send_with_headers)

    def _get_refusal(self, connection: HTTPConnection) -> str | None:
        own_origin = f"http://{connection.headers.get('host')}"
        if connection.headers.get("origin", own_origin) != own_origin:
            return "The request's Origin is not this server."
        token = connection.query_params.get("token", "")
        if not secrets.compare_digest(token.encode(), self.token.encode()):
            return "The token is missing or wrong. Open the URL that drusen-review printed last."
        return None
