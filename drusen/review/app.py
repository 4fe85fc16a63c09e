"""The HTTP routes. Handlers are synchronous, so Starlette runs them in its thread pool."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from drusen.errors import DrusenError
from drusen.report import page
from drusen.review.edits import EditRequest
from drusen.review.exporter import BackgroundExporter
from drusen.review.security import LOOPBACK_HOSTS, MAX_BODY_BYTES, TokenMiddleware
from drusen.review.session import ReviewSession
from drusen.review.updates import UpdateLog
from drusen.study.editing import remeasure_record
from drusen.study.export import list_changes, list_entries
from drusen.study.record import ImageRecord
from drusen.study.store import ImageNotFoundError, RevisionConflictError, Study

_WARM_UP_DELAY_SECONDS = 0.15
_MAX_IMAGE_ID = 2**63 - 1  # SQLite's largest integer.
_REPORT_MEDIA_TYPES = {".js": "text/javascript", ".jpg": "image/jpeg"}
_STATUS_CODES: dict[type, int] = {ImageNotFoundError: 404, RevisionConflictError: 409}


def create_app(study: Study, exporter: BackgroundExporter, token: str) -> Starlette:
    """The application that serves `study` to requests that carry `token`."""
    handlers = _Handlers(study, exporter)
    routes = [
        Route("/", handlers.get_page),
        Route("/api/updates/{since:int}", handlers.get_updates),
        Route("/api/missing", handlers.get_missing_paths),
        Route("/api/images/{id:int}", handlers.get_image),
        Route("/api/images/{id:int}/picture", handlers.get_picture),
        Route("/api/images/{id:int}/detail", handlers.get_picture),
        Route("/api/images/{id:int}/edits", handlers.post_edit, methods=["POST"]),
        Route("/report/{path:path}", handlers.get_report_file),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK_HOSTS),
        Middleware(TokenMiddleware, token=token),
    ]
    return Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers={DrusenError: _make_error_response},
        max_body_size=MAX_BODY_BYTES,
    )


class _Handlers:
    def __init__(self, study: Study, exporter: BackgroundExporter) -> None:
        self.study = study
        self.exporter = exporter
        self.session = ReviewSession(study)
        self.updates = UpdateLog(study)
        self._prefetcher = ThreadPoolExecutor(1)
        self._prefetcher.submit(self.updates.observe)  # Reads the records while the browser starts.
        self._opened_id: int | None = None

    def get_page(self, request: Request) -> Response:
        editor = {"sequence": self.updates.observe()[0]}
        entries = list_entries(self.study)
        return HTMLResponse(page.render_page(entries, list_changes(self.study), editor))

    def get_updates(self, request: Request) -> Response:
        updates = self.updates.list_updates(request.path_params["since"])
        return _make_json_response(updates | {"export_error": self.exporter.error})

    def get_missing_paths(self, request: Request) -> Response:
        records = (record for record in self.study.list_records() if record.has_row)
        missing = {one.id: one.location for one in records if not one.path.exists()}
        return _make_json_response(missing)

    def get_image(self, request: Request) -> Response:
        record = self._get_record(request)
        description = self.session.describe_image(record)
        self._opened_id = record.id
        return _make_json_response(description)

    def get_picture(self, request: Request) -> Response:
        is_detailed = request.url.path.endswith("/detail")
        record = self._get_record(request)
        picture = self.session.encode_picture(record, is_detailed)
        # Not before the picture: the first warm-up imports torch, which holds the GIL for seconds.
        if not is_detailed:
            self._prefetcher.submit(self._warm_caches, record)
        return Response(picture, media_type="image/jpeg")

    async def post_edit(self, request: Request) -> Response:
        try:
            edit_request = EditRequest.model_validate_json(await request.body())
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"])) or "body"
            return PlainTextResponse(f"{location}: {first['msg']}", status_code=422)
        return await run_in_threadpool(self._apply_edit, request, edit_request)

    def get_report_file(self, request: Request) -> Response:
        """The views and pictures that a comparison of visits loads, as the page on disk does."""
        directory = (self.study.directory / "report").resolve()
        try:
            path = (directory / request.path_params["path"]).resolve(strict=True)
        except OSError, ValueError:
            raise HTTPException(404) from None
        media_type = _REPORT_MEDIA_TYPES.get(path.suffix)
        if not (media_type and path.is_relative_to(directory) and path.is_file()):
            raise HTTPException(404)
        return FileResponse(path, media_type=media_type)

    def _get_record(self, request: Request) -> ImageRecord:
        return self.study.get_record(min(request.path_params["id"], _MAX_IMAGE_ID))

    def _apply_edit(self, request: Request, edit_request: EditRequest) -> Response:
        record = self.session.apply_edit(self._get_record(request).id, edit_request)
        self.exporter.request_export()
        return _make_json_response(self.session.describe_image(record))

    def _warm_caches(self, record: ImageRecord) -> None:
        """Prepare for the first stroke. An error is dropped, since that stroke raises it again."""
        # The picture loads first, and an eye that the reviewer only passes costs nothing.
        if record.id == self._opened_id:
            time.sleep(_WARM_UP_DELAY_SECONDS)
        if record.id == self._opened_id:
            remeasure_record(self.study, record)  # Saves nothing; it caches each lesion's shape.
            self.session.sources.load_smart_brush(record)


def _make_json_response(content: Any) -> Response:
    return Response(page.encode_json(content), media_type="application/json")


def _make_error_response(request: Request, error: Exception) -> Response:
    message = str(error).encode(errors="backslashreplace")
    return PlainTextResponse(message, status_code=_STATUS_CODES.get(type(error), 422))
