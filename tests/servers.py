"""A real server in a thread of the test, on loopback."""

import io
import json
import socket
import threading
import time
import wave
from contextlib import closing, contextmanager
from http.client import HTTPResponse
from itertools import zip_longest
from types import SimpleNamespace

import httpx
import openai

from blockdraft.serving.models import ModelSource
from blockdraft.serving.server import Hangups, Server, listen
from blockdraft.serving.service import Service
from blockdraft.serving.settings import Settings
from blockdraft.speech.audio import RATE


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def exchange(port, request):
    """Send these bytes, and return the answer's status and body."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(request)
        (response := HTTPResponse(connection)).begin()
        return response.status, response.read()


def posted(path, body, **headers):
    """Return a POST as bytes. A body that is not bytes is sent as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    headers = {"Host": "localhost", "Content-Length": len(body)} | headers
    lines = [
        f"POST {path} HTTP/1.1",
        *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


def wav_bytes(samples):
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return content.getvalue()


def clients(port, key="unused"):
    url = f"http://127.0.0.1:{port}"
    official = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60)
    return official, httpx.Client(base_url=url, timeout=60, trust_env=False)


@contextmanager
def running(*bundles, held=False, backend="auto", names=(), **settings):
    """While `gate` is clear, the first model's verifier waits."""
    gate, faults = threading.Event(), []
    sources = [
        ModelSource(str(bundle), backend, threads=1, name=name)
        for bundle, name in zip_longest(bundles, names)
    ]
    with closing(Service(sources, Settings(**settings))) as service, listen("127.0.0.1", 0) as listener:
        generator = (model := next(iter(service.models))).generator
        score = generator.runtime.loop.verifier.score
        generator.runtime.loop.verifier.score = lambda *arguments: gate.wait(60) and score(*arguments)
        server, port = Server(service, hangups := Hangups()), listener.getsockname()[1]

        def serve():
            try:
                server.serve_on(listener)
            except Exception as error:
                faults.append(error)

        (thread := threading.Thread(target=serve)).start()
        if not held:
            gate.set()
            eventually(lambda: service.state == "ready")
        client, http = clients(port, settings.get("api_key", "unused"))
        try:
            yield SimpleNamespace(
                client=client,
                http=http,
                port=port,
                gate=gate,
                hangups=hangups,
                service=service,
                model=model,
                generator=generator,
                server=server,
                thread=thread,
            )
        finally:
            gate.set()
            server.should_exit = True
            thread.join()
    assert bool(faults) == (service.state == "failed")
