"""Do prompts 64 at a time, and print how many were answered: `python limited.py MODULE COUNT [RETRIES]`."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

CONCURRENCY = 64


def set_retries(retries):
    """All the peers send through the `openai` package, whose clients try again twice by default."""
    from openai._base_client import BaseClient

    original = BaseClient.__init__
    BaseClient.__init__ = lambda self, **options: original(self, **{**options, "max_retries": retries})


async def awaited(arun, prompts):
    places = asyncio.Semaphore(CONCURRENCY)

    async def one(prompt):
        async with places:
            return await arun(prompt)

    return await asyncio.gather(*map(one, prompts), return_exceptions=True)


def in_threads(run, prompts):
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        futures = [pool.submit(run, prompt) for prompt in prompts]
    return [future.exception() or future.result() for future in futures]


def main(module, count, retries=None):
    if retries:
        set_retries(int(retries))
    client = __import__(module)
    prompts = [f"Job {n}: script delay_ms=100" for n in range(int(count))]
    if hasattr(client, "arun"):
        answers = asyncio.run(awaited(client.arun, prompts))
    else:
        answers = in_threads(lambda prompt: client.run_many([prompt])[0], prompts)
    print(f"\n{answers.count('saw-0')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
