"""A proxy on loopback that adds 30 ms to each request, and may limit the speed of the replies."""

import asyncio
import math
import threading
import time
from urllib.parse import urlsplit

from minio_server import HOST, free_port

DELAY_SECONDS = 0.03


class Link:
    """What all the replies of one proxy share."""

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self.free_at = 0.0

    def wait_for(self, size: int) -> float:
        now = time.monotonic()
        self.free_at = max(self.free_at, now) + size / self.bytes_per_second
        return self.free_at - now


async def relay(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, link: Link | None
) -> None:
    try:
        while data := await source.read(1 << 20):
            await asyncio.sleep(link.wait_for(len(data)) if link else DELAY_SECONDS)
            sink.write(data)
            await sink.drain()
    except ConnectionError:
        pass
    sink.close()


async def delay_requests(port: int, server_port: int | None, link: Link) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection(HOST, server_port, limit=1 << 22)
        await asyncio.gather(relay(reader, requests, None), relay(replies, writer, link))

    await (await asyncio.start_server(connect, HOST, port, backlog=1024)).serve_forever()


def delayed(endpoint: str, bytes_per_second: float = math.inf) -> str:
    """Start a proxy for `endpoint`, which lasts as long as the process, and return its URL."""
    port = free_port()
    proxy = delay_requests(port, urlsplit(endpoint).port, Link(bytes_per_second))
    threading.Thread(target=asyncio.run, args=[proxy], daemon=True).start()
    return f"http://{HOST}:{port}"
