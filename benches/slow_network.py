"""A proxy on loopback that adds 30 ms to each request."""

import asyncio
import threading
from urllib.parse import urlsplit

from minio_server import HOST, free_port

DELAY_SECONDS = 0.03


async def relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    try:
        while data := await source.read(1 << 20):
            await asyncio.sleep(delay)
            sink.write(data)
            await sink.drain()
    except ConnectionError:
        pass
    sink.close()


async def delay_requests(port: int, server_port: int | None) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection(HOST, server_port, limit=1 << 22)
        await asyncio.gather(relay(reader, requests, DELAY_SECONDS), relay(replies, writer, 0))

    await (await asyncio.start_server(connect, HOST, port, backlog=1024)).serve_forever()


def delayed(endpoint: str) -> str:
    """Start a proxy for `endpoint`, which lasts as long as the process, and return its URL."""
    port = free_port()
    proxy = delay_requests(port, urlsplit(endpoint).port)
    threading.Thread(target=asyncio.run, args=[proxy], daemon=True).start()
    return f"http://{HOST}:{port}"
