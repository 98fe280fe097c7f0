"""Puts the routes behind the gate."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from lamina.server.access import Access
from lamina.server.faults import Fault
from lamina.server.gate import Gate
from lamina.server.replies import refusal
from lamina.server.routes import chat, completions, llama_cpp, scores, slots, status, text, vectors
from lamina.server.service import Service

PAGE = Path(__file__).with_name("page")
PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, access: Access) -> FastAPI:
    cors = Middleware(
        CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    app = FastAPI(
        openapi_url=None,  # its pages load scripts from elsewhere
        middleware=[*[cors] * bool(access.origins), Middleware(Gate, service=service, access=access)],
        exception_handlers={Fault: _refuse, HTTPException: _refuse_route},
    )
    app.state.service = service
    for module in chat, completions, llama_cpp, vectors, scores, text, slots, status:
        app.include_router(module.router)
    app.include_router(_page_router())
    return app


def _page_router() -> APIRouter:
    router, files = APIRouter(), {file.name: file for file in PAGE.iterdir() if file.suffix in PAGE_TYPES}

    @router.get("/")
    @router.get("/page/{name}")
    async def page(request: Request) -> Response:
        if not (file := files.get(request.path_params.get("name", "index.html"))):
            raise HTTPException(404)
        return Response(file.read_bytes(), media_type=PAGE_TYPES[file.suffix], headers=PAGE_HEADERS)

    return router


async def _refuse(request: Request, fault: Fault) -> Response:
    return refusal(fault)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    return refusal(Fault(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}"))
