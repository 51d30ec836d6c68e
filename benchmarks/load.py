"""A server under load, compared with the library doing the same work offline.

python -m benchmarks.load BUNDLE multi30k/test_2016_flickr.en
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice

import click
import numpy as np

from benchmarks.race import precision_flag, report
from benchmarks.workload import read_inputs
from blockdraft import Generator, Options
from blockdraft.serving.settings import BATCH_SIZE

ROUNDS = 2  # of the server and the library in turn


@contextmanager
def serving(*arguments: object) -> Iterator[tuple[int, subprocess.Popen[str]]]:
    """`blockdraft serve` on a free port of the loopback interface, once it is ready."""
    command = [sys.executable, "-m", "blockdraft", "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at http://.*:(\d+)", log)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"The server did not start: {log}")
                log += line
            yield int(found[1]), process
        finally:
            process.terminate()


class Client:
    """The standard library's, since a heavier one would take the server's cores."""

    def __init__(self, port: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port)

    def timed(self, text: str, **fields: object) -> tuple[float, str]:
        start = time.perf_counter()
        self._connection.request("POST", "/v1/completions", json.dumps({"prompt": text} | fields).encode())
        answer = json.load(self._connection.getresponse())["choices"][0]["text"]
        return time.perf_counter() - start, answer


def run_clients(port: int, texts: list[str], clients: int) -> dict[int, tuple[float, str]]:
    """Each client sends its next request when it has its answer."""
    queue, outcomes = iter(list(enumerate(texts))), {}

    def work(client: Client) -> None:
        for index, text in queue:
            outcomes[index] = client.timed(text)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(work, [Client(port) for _ in range(clients)]))
    return outcomes


def added_latency(port: int, generator: Generator, texts: list[str]) -> float:
    """The median difference in ms, for each text given to both in turn."""
    client, differences = Client(port), []
    for index, text in enumerate(texts):
        served = client.timed(text)[0] if index % 2 else None
        start = time.perf_counter()
        generator.generate(text)
        direct = time.perf_counter() - start
        differences.append((served or client.timed(text)[0]) - direct)
    return 1000 * float(np.median(differences))


def behind_long(port: int, generator: Generator, texts: list[str]) -> tuple[int, float, list[float]]:
    """A source at the limit: its tokens, its seconds, and the factor by which it slows each short request."""
    client, tokens = Client(port), generator.bundle.manifest.model.max_source_tokens
    alone = {text: min(client.timed(text)[0] for _ in range(2)) for text in texts[:8]}
    long, slowdowns = " ".join(islice(cycle(" ".join(texts).split()), tokens)), []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(Client(port).timed, long, raw=True, truncate=True)
        for text in cycle(alone):
            slowdowns.append(client.timed(text)[0] / alone[text])
            if running.done():
                break
    return tokens, running.result()[0], slowdowns


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs")
@click.option("--requests", type=click.IntRange(min=1), default=128, show_default=True, help="In each round.")
@precision_flag
def main(bundle: str, inputs: str, requests: int, precision: str | None) -> None:
    texts = read_inputs(inputs)[:requests]
    table = [["Clients", "Requests a second", "p50 ms", "p99 ms", "Over offline batching", "Same text"]]
    flags = [f"--precision={precision}"] * bool(precision)
    with serving(bundle, *flags) as (port, _), Generator.load(bundle, precision=precision) as generator:
        added = added_latency(port, generator, texts[:60])
        tokens, long_seconds, slowdowns = behind_long(port, generator, texts)
        for clients in (1, 4, 16, 64):
            part, served, offline, latencies, same = texts[: 32 * clients], 0.0, 0.0, [], 0
            for _ in range(ROUNDS):
                start = time.perf_counter()
                outcomes = run_clients(port, part, clients)
                middle = time.perf_counter()
                results = generator.generate(part, Options(batch_size=min(clients, BATCH_SIZE)))
                served, offline = served + middle - start, offline + time.perf_counter() - middle
                latencies += [1000 * seconds for seconds, _ in outcomes.values()]
                same += sum(outcomes[index][1] == result.text for index, result in enumerate(results))
            percentiles = [f"{ms:,.0f}" for ms in np.percentile(latencies, [50, 99])]
            count = len(latencies)
            table.append(
                [
                    str(clients),
                    f"{count / served:.1f}",
                    *percentiles,
                    f"{offline / served:.2f}x",
                    f"{same} of {count}",
                ]
            )
    click.echo(report(generator, len(texts), BATCH_SIZE, table))
    click.echo(f"\nAt 1 client the server adds {added:.1f} ms to the library's latency.")
    click.echo(
        f"Beside a source of {tokens:,} tokens, which takes {long_seconds:.1f} s, {len(slowdowns)} short "
        f"requests take a median of {np.median(slowdowns):.1f} and at most {max(slowdowns):.1f} times longer."
    )


if __name__ == "__main__":
    main()
