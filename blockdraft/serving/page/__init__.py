"""The page at `/`, on which drafted and plain decoding race.

Its files are the same for every model and need no key. Their links are relative, so any path prefix works.
"""

from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response

from blockdraft.serving.page.description import describe
from blockdraft.serving.service import Service

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # With trusted types required and none allowed, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; "
        "trusted-types 'none'"
    ),
    "Permissions-Policy": "microphone=(self), camera=()",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Otherwise an upgrade could mix old and new files.
}


def add_page(app: FastAPI, service: Service) -> None:
    contents = {
        file.name: file.read_bytes()
        for file in files(__package__).iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }

    @app.get("/")
    async def page() -> Response:
        return await page_file("page.html")

    @app.get("/page/model")
    def page_model(request: Request, name: str | None = None) -> dict[str, Any]:
        """It runs in a thread, since it may read a vocabulary. An unknown name gets the first model."""
        service.authorise(request.headers.get("authorization"))
        models = {model.name: model for model in service.models}
        model, settings = models.get(name or "") or next(iter(models.values())), service.settings
        limits = {
            "max_upload_bytes": settings.max_upload_bytes,
            "max_audio_seconds": settings.max_audio_seconds,
        }
        return describe(model) | limits | {"models": list(models)}

    @app.get("/page/{name}")
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)
