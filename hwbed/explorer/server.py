"""The local server. It sends the page, keeps uploads, and hands each job to a worker."""

import asyncio
import json
import mimetypes
import os
import shutil
import signal
import socket
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from hwbed.core.errors import InputError
from hwbed.explorer.files import Files
from hwbed.explorer.gate import Gate
from hwbed.explorer.guard import Guard
from hwbed.explorer.job import Answer
from hwbed.explorer.lanes import Lane
from hwbed.explorer.opening import opening
from hwbed.explorer.worker import LONG, QUICK, Call, fault, line

USUAL_PORT = 8642
"""A link holds the port, so it is the same each time unless another program has it."""
MOST_BODY_BYTES = 1_000_000
_HOST = "127.0.0.1"


def _json(reply: Answer, status: int = 200) -> Response:
    return Response(line(reply), status, media_type="application/json")


def _not_a_number(name: str) -> None:
    raise ValueError(name)


class Explorer:
    def __init__(self, gate: Gate, start: dict[str, Any]) -> None:
        self._gate, self._start, self._folder = gate, start, gate.files.folder
        (empty := self._folder / "empty").mkdir()
        self._quick = Lane(empty, least=2, most=4)
        self._long = Lane(empty, least=1, most=3)

    def app(self) -> Starlette:
        mimetypes.add_type("text/javascript", ".js")  # Windows may have another type for it.
        plotly = Path(str(resources.files("plotly") / "package_data" / "plotly.min.js"))
        routes = [
            Route("/api/opening", lambda request: _json(self._start)),
            Route("/api/upload", self._upload, methods=["POST"]),
            Route("/api/{job}", self._job, methods=["POST"], max_body_size=MOST_BODY_BYTES),
            Route("/plotly.js", lambda request: FileResponse(plotly)),
            Mount("/", StaticFiles(packages=[("hwbed.explorer", "page")], html=True)),
        ]
        return Starlette(routes=routes, middleware=[Middleware(Guard)], lifespan=self._lifespan)

    def close(self) -> None:
        self._quick.close()
        self._long.close()

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async def fill() -> None:
            await self._quick.fill()
            await self._long.fill()

        filling = asyncio.create_task(fill())
        yield
        filling.cancel()
        shutil.rmtree(self._folder, ignore_errors=True)  # After SIGTERM, nothing runs once uvicorn returns.

    async def _upload(self, request: Request) -> Response:
        try:
            name = request.query_params.get("name", "")
            return _json({"answer": await self._gate.files.upload(name, request.stream())})
        except InputError as error:
            return _json(fault(error.message), 413)
        except (ClientDisconnect, OSError) as error:
            return _json(fault(f"the upload was not saved. {error}"), 400)

    async def _job(self, request: Request) -> Response:
        name, asked = request.path_params["job"], None
        if name not in QUICK | LONG:
            return _json(fault("There is no such job."), 404)
        with suppress(ValueError, RecursionError, ClientDisconnect):
            asked = json.loads(await request.body(), parse_constant=_not_a_number)
        if not isinstance(asked, dict):
            return _json(fault("Expected a JSON object."), 400)
        lane = self._long if name in LONG else self._quick
        # A browser has six connections for all its tabs, so long jobs must not queue on them.
        if lane is self._long and lane.jobs >= lane.most:
            return _json(fault(f"{lane.most} long jobs are running. Wait for one, or cancel it."), 429)
        call = Call(name, asked, self._gate, self._folder / f"stop-{uuid.uuid4().hex}")
        return StreamingResponse(lane.lines(call), media_type="application/x-ndjson")


class _Server(uvicorn.Server):
    """It ends the jobs first, since uvicorn waits for their requests."""

    def __init__(self, explorer: Explorer) -> None:
        # Uvicorn's own logging set-up would close the handlers of a program that calls us.
        logs: dict[str, Any] = {"log_config": None, "log_level": "warning"}
        super().__init__(uvicorn.Config(explorer.app(), ws="none", proxy_headers=False, **logs))
        self._explorer = explorer
        self.config.timeout_graceful_shutdown = 3

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._explorer.close()
        await super().shutdown(sockets)


def _listening(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server((_HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listening(0)
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {cause}. Give another --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(scenario: str | None, port: int | None, ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `ready` gets the page's address, once it can be opened."""
    with tempfile.TemporaryDirectory(prefix="hwbed-explore-", ignore_cleanup_errors=True) as folder:
        gate = Gate(Files(Path(folder)))
        server = _Server(Explorer(gate, opening(scenario, gate)))
        if hasattr(signal, "SIGHUP"):  # A closed terminal must leave no uploads behind.
            signal.signal(signal.SIGHUP, server.handle_exit)
        with _listening(port) as listener, suppress(KeyboardInterrupt):
            ready(f"http://{_HOST}:{listener.getsockname()[1]}/")
            server.run([listener])
