"""Callers of the HTTP API. The ones that run beside a measurement are processes of their own."""

import asyncio
import json
import multiprocessing
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

PROBE_PERIOD = 0.005


class Caller:
    """One connection. After a failure it goes to the next of three replicas."""

    def __init__(self, replica: int = 0):
        self.replica, self.streams = replica, None

    async def post(self, path: str, **request) -> dict:
        body = json.dumps(request).encode()
        head = (
            f"POST /v1/{path} HTTP/1.1\r\nHost: broker\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        for _ in range(200):
            with suppress(OSError, asyncio.IncompleteReadError):
                self.streams = self.streams or await asyncio.open_connection(f"127.0.0.1{self.replica}", 8080)
                reader, writer = self.streams
                writer.write(f"{head}\r\n\r\n".encode() + body)
                status, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
                length = dict(header.split(": ", 1) for header in headers if header).get("content-length", 0)
                answer = await reader.readexactly(int(length))
                if " 200 " in status:
                    return json.loads(answer)
                if " 503 " not in status:
                    raise RuntimeError(f"{path}: {answer}")
            if self.streams:
                self.streams[1].close()
            self.replica, self.streams = (self.replica + 1) % 3, None
            await asyncio.sleep(0.02)
        raise TimeoutError(path)

    async def handle(self, group: str, outcome: dict, **receive) -> int:
        """Receives once, gives each message that outcome, and returns how many there were."""
        messages = (await self.post(f"groups/{group}/receive", **receive))["messages"]
        if messages:
            outcomes = [{"receipt": message["receipt"], **outcome} for message in messages]
            await self.post(f"groups/{group}/settle", outcomes=outcomes)
        return len(messages)


def for_each[T](items: Iterable[T], work: Callable[[Caller, T], Awaitable], callers: int = 16):
    async def share(rest: Iterator[T]):
        caller = Caller()
        for item in rest:
            await work(caller, item)

    async def all_shares():
        rest = iter(items)
        await asyncio.gather(*(share(rest) for _ in range(callers)))

    asyncio.run(all_shares())


@contextmanager
def beside(work: Callable[[], Awaitable]):
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(work()))
    process.start()
    try:
        yield
        if not process.is_alive():
            raise RuntimeError("a caller has failed")
    finally:
        process.kill()
        process.join()


def workers(places: list[tuple[str, str]]):
    """Keeps one worker waiting for each group and topic in the list, on all replicas alike."""

    async def worker(number: int, group: str, topic: str):
        await asyncio.sleep(number / 1000)
        caller = Caller(number % 3)
        while True:
            await caller.handle(group, {"outcome": "done"}, topic=topic, member=f"w{number}", waitMs=60_000)

    async def all_workers():
        await asyncio.gather(*(worker(number, *place) for number, place in enumerate(places)))

    return beside(all_workers)


@contextmanager
def probe(replica: int) -> Iterator[Callable[[], list[float]]]:
    """Sends to the topic `probe` at a fixed rate. Yields a function that returns the seconds that each send since its
    last call has taken, from when it was due."""
    waits = multiprocessing.get_context("fork").Queue()

    async def send(due: float, idle: list[Caller]) -> tuple[float, float]:
        caller = idle.pop() if idle else Caller(replica)
        await caller.post("topics/probe/send", messages=[{"body": "x", "id": str(due)}])
        idle.append(caller)
        return due, time.monotonic() - due

    async def keep_sending():
        """No send waits for an earlier one, so that the figure is the broker's and not this client's own queue."""
        idle, sends, due = [], deque(), time.monotonic()
        while True:
            await asyncio.sleep(due - time.monotonic())
            sends.append(asyncio.create_task(send(due, idle)))
            while sends[0].done():
                waits.put(sends.popleft().result())
            due += PROBE_PERIOD

    def take() -> list[float]:
        now, taken = time.monotonic(), []
        while (sent := waits.get(timeout=60))[0] < now:
            taken.append(sent[1])
        return [*taken, sent[1]]

    with beside(keep_sending):
        yield take
