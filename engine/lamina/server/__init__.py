"""An HTTP server for OpenAI's and llama.cpp's clients."""

import importlib.util

from lamina.errors import LaminaError

if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
    raise LaminaError('the server needs more packages: install Lamina with its extra, as in ".[server]"')

from lamina.server.running import Server, serving

__all__ = ["Server", "serving"]
