"""Do a batch at concurrency 64 against a server that allows 20 requests a second; print a Markdown table.

Prometheus runs as `batch`, with its journal. The peers have their default settings, unless --retries is given. A reply
takes 100 ms. The rate is that of the answered requests, from the first request to the last answer, as a share of the
limit; it can pass 100%, since the first second's worth is allowed at once. Needs Linux.
"""

import argparse
import asyncio
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import model_server
import peers
import venvs

sys.path.append(str(venvs.ROOT / "tests" / "support"))
from rate_limits import LIMITS

RATE = 20
TIME_LIMIT = 300
LIMITED = peers.MEASURE.with_name("limited.py")
REFUSAL = b'{"error": {"message": "Too many requests.", "type": "rate_limit_error"}}'


class LimitedServer:
    """The scripted server behind a limit. With `hints`, a refusal has Retry-After, in whole seconds."""

    def __init__(self, limit, hints):
        self.limit, self.hints = limit, hints
        self.answered = self.refused = 0
        self.first = self.last = None

    async def respond(self, body):
        self.first = self.first or time.monotonic()
        if wait := self.limit.wait(time.monotonic()):
            self.refused += 1
            hint = b"Retry-After: %d\r\n" % math.ceil(wait) if self.hints else b""
            head = b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\n%sContent-Length: %d\r\n\r\n"
            return head % (hint, len(REFUSAL)) + REFUSAL
        delay, words, calls = model_server.follow_script(body)
        await asyncio.sleep(delay)
        self.answered += 1
        self.last = time.monotonic()
        respond = model_server.streamed_response if model_server.STREAM.search(body) else model_server.whole_response
        return respond(words, calls)

    async def handle(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while True:
                length = model_server.LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
                writer.write(await self.respond(await reader.readexactly(int(length[1]))))


def completed_lines(name, url, args):
    """Run one client in a new process. Gives None if it runs out of time."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if name == "prometheus":
            venvs.copy_product(folder)
            (folder / "lines").write_text("".join(f"Job {n}: script delay_ms=100\n" for n in range(args.lines)))
            words = ["-m", "prometheus", "batch", "lines", "--concurrency", 64, "--model-name", "m", "--root", "."]
        else:
            words = [LIMITED, "with_" + name.replace("-", "_"), args.lines, args.retries or ""]
        command = [venvs.prepare(name), *map(str, words)]
        options = {"env": peers.environment(url, folder), "cwd": folder, "timeout": TIME_LIMIT}
        try:
            done = subprocess.run(command, capture_output=True, text=True, **options)
        except subprocess.TimeoutExpired:
            return None
    if not done.stdout:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    if name == "prometheus":
        return sum(json.loads(line)["output"] == "saw-0" for line in done.stdout.splitlines())
    return int(done.stdout.split()[-1])


async def cell(name, limit, hints, args):
    server = LimitedServer(LIMITS[limit](RATE), hints)
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0, backlog=4096) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        completed = await asyncio.to_thread(completed_lines, name, url, args)
    share = server.answered / (server.last - server.first) / RATE
    return f"{'out of time' if completed is None else completed} / {share:.0%} / {server.refused:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", **peers.some_of(["prometheus", *venvs.PEERS]))
    parser.add_argument("--limits", **peers.some_of(list(LIMITS)))
    parser.add_argument("--hints", **peers.some_of(["none", "Retry-After"]))
    parser.add_argument("--lines", type=int, default=600, metavar="N", help="default: 600")
    parser.add_argument("--retries", type=int, metavar="N", help="the peers' max_retries")
    args = parser.parse_args()
    print(f"Lines completed of {args.lines} / share of the allowed rate / refusals\n")
    print(f"| Limit | Hints | {' | '.join(args.only)} |\n|---|---|{'--:|' * len(args.only)}")
    for hints in args.hints:
        for limit in args.limits:
            cells = [asyncio.run(cell(name, limit, hints != "none", args)) for name in args.only]
            print(f"| {limit} | {hints} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
