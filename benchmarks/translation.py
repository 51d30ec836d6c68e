"""What a translator's default changes beside --raw.

python -m benchmarks.translation news BUNDLE wmt/newstest2013.en-de.en wmt/newstest2013.en-de.de
python -m benchmarks.translation messages BUNDLE examples/messages.jsonl
python -m benchmarks.translation spans BUNDLE examples/interface-strings.txt
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import click
import httpx
from sacrebleu import corpus_chrf

from benchmarks.load import serving
from benchmarks.workload import read_inputs
from blockdraft import Generator, Options, Result
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import read_texts
from blockdraft.text.documents import find_marks

Message = dict[str, Any]

_CURRENCIES = (
    "£|pfund|gbp|pound|quid",
    r"\$|dollar|usd|buck",
    "€|eur",
    "¥|yen|jpy",
    "₹|rup|inr",
    "chf|fran[kc]",
)
_LOST_LETTER = re.compile(r"\ufffd|\b(?:ffn|ffentl|nder[nu]|sterreich|rzt|gypt|rger|lter|l\b)")


@click.group(help=__doc__)
def main() -> None:
    pass


def losses(message: Message, result: Result) -> Iterator[tuple[str, object]]:
    """Yield the kind of each loss, with what was lost. None of the product's own checks is used."""
    text, lower = result.text, result.text.lower()
    yield from (
        ("sentence", stems) for stems in message["keywords"] if not any(each in lower for each in stems)
    )
    yield from (
        ("span", span) for span in message["spans"] if text.count(span) != message["text"].count(span)
    )
    yield from (
        ("letter", word) for word in _LOST_LETTER.findall(text) if word not in message["text"].split()
    )
    numbers = {_digits(number) for number in re.findall(r"\d+(?:[.,\s]\d{3})*(?:[.,]\d+)?", text)}
    for amount in message["amounts"]:
        currency = next((each for each in _CURRENCIES if re.search(each, amount.lower())), "")
        if not re.search(currency, lower) or (_digits(amount) and _digits(amount) not in numbers):
            yield "amount", amount
    if text.count("\n") != message["text"].count("\n"):
        yield "line break", ""


def _digits(amount: str) -> str:
    return re.sub(r"[.,]00\b|\D", "", amount)


def interfaces(bundle: str, http: httpx.Client) -> dict[str, Callable[[list[str]], list[str]]]:
    """Return a way to translate through each interface, with no option given."""

    def post(path: str, **body: object) -> Any:
        return http.post(path, json=body).raise_for_status()

    def command(texts: list[str]) -> list[str]:
        run = [sys.executable, "-m", "blockdraft", "generate", bundle, "--json", "--", *texts]
        return [json.loads(row)["text"] for row in subprocess.check_output(run, text=True).splitlines()]

    def stream(text: str) -> str:
        events = re.findall(r"^data: (\{.*)", post("/v1/completions", prompt=text, stream=True).text, re.M)
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    def chat(text: str) -> str:
        answer = post("/v1/chat/completions", messages=[{"role": "user", "content": text}])
        return str(answer.json()["choices"][0]["message"]["content"])

    def kserve(texts: list[str]) -> list[str]:
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
        name = http.get("/v1/models").json()["data"][0]["id"]
        return list(post(f"/v2/models/{name}/infer", inputs=[tensor]).json()["outputs"][0]["data"])

    def deepl(texts: list[str]) -> list[str]:
        return [
            each["text"]
            for each in post("/v2/translate", text=texts, target_lang="DE").json()["translations"]
        ]

    return {
        "command line": command,
        "completions": lambda texts: [
            each["text"] for each in post("/v1/completions", prompt=texts).json()["choices"]
        ],
        "stream": lambda texts: list(map(stream, texts)),
        "chat": lambda texts: list(map(chat, texts)),
        "DeepL": deepl,
        "Hugging Face": lambda texts: [each["translation_text"] for each in post("/", inputs=texts).json()],
        "KServe": kserve,
    }


@main.command()
@click.argument("bundle")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--limit", type=int)
def messages(bundle: str, path: Path, limit: int | None) -> None:
    """What ordinary messages lose in German, and whether every interface gives the same text.

    Each lists its spans, its amounts, and for each sentence some stems of which a translation has one. A
    sentence without any of its stems is printed, since only a reader can tell a loss from a synonym.
    """
    messages = [json.loads(line) for line in path.read_text().splitlines()][:limit]
    texts = [message["text"] for message in messages]
    with Generator.load(bundle) as generator:
        raw, results = (generator.generate(texts, Options(raw=each, batch_size=32)) for each in (True, False))
    for name, own in (("raw", raw), ("default", results)):
        kinds = Counter(
            kind for pair in zip(messages, own, strict=True) for kind in {kind for kind, _ in losses(*pair)}
        )
        click.echo(f"{name}: of {len(messages)} messages, those that may have lost something: {dict(kinds)}")
    for message, result in zip(messages, results, strict=True):
        if (lost := list(losses(message, result))) or result.warnings:
            click.echo(f"{message['text']!r}\n  {result.text!r}\n  {lost} {result.warnings}")
    left = sum(result.warning_kinds.count("untranslated") for result in results)
    click.echo(
        f"{left} of {sum(len(message['keywords']) for message in messages)} sentences are left as they were."
    )
    with (
        serving(bundle) as (port, _),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as http,
    ):
        for name, translate in interfaces(bundle, http).items():
            theirs = [
                text for start in range(0, len(texts), 10) for text in translate(texts[start : start + 10])
            ]
            same = sum(text == result.text for text, result in zip(theirs, results, strict=True))
            click.echo(f"{name}: {same} of {len(texts)} are the library's text.")


def seconds_in_turn(generator: Generator, texts: list[str], sides: list[Options]) -> list[list[float]]:
    """Give each text to each side. The order is random, since the planner learns from the side before."""
    times: list[list[float]] = [[] for _ in sides]
    rng = random.Random(0)
    for text in texts:
        for side in rng.sample(range(len(sides)), len(sides)):
            start = time.perf_counter()
            generator.generate(text, sides[side])
            times[side].append(time.perf_counter() - start)
    return times


@main.command()
@click.argument("bundle")
@click.argument("sources")
@click.argument("references")
@click.option("--limit", type=int)
@click.option("--timed", default=100, help="Time this many lines that the default leaves as they are.")
@click.option("--threads", type=int)
def news(
    bundle: str, sources: str, references: str, limit: int | None, timed: int, threads: int | None
) -> None:
    """Quality, warnings and time, on lines that have references."""
    texts, wanted = read_inputs(sources)[:limit], read_inputs(references)[:limit]
    with Generator.load(bundle, threads=threads) as generator:
        raw, default = (generator.generate(texts, Options(raw=each, batch_size=32)) for each in (True, False))
        for name, results in (("raw", raw), ("default", default)):
            chrf = corpus_chrf([result.text for result in results], [wanted]).score
            kinds = Counter(kind for result in results for kind in {*result.warning_kinds})
            warned = sum(bool(result.warnings) for result in results)
            click.echo(f"{name}: chrF {chrf:.2f}; {warned} of {len(texts)} lines warn: {dict(kinds)}")
        same = [text for text, one, other in zip(texts, raw, default, strict=True) if one.text == other.text]
        click.echo(f"{len(same)} lines have the model's own output.")
        if timed:
            plain, checked = seconds_in_turn(generator, same[:timed], [Options(raw=True), Options()])
            middle = median(one / other for one, other in zip(checked, plain, strict=True))
            click.echo(
                f"Their time over raw: {sum(checked) / sum(plain):.3f} in all, {middle:.3f} at the median."
            )


def marked(text: str) -> Counter[str]:
    return Counter(text[mark.start : mark.end] for mark in find_marks(text))


async def count_intact(generator: Generator, texts: list[str]) -> dict[str, int]:
    plain = await generator.agenerate(texts, Options(raw=True))
    with await generator.prepare(texts) as submission:
        results = {index: last.result for index, last in submission.chunks()}
    return {
        "inputs": len(texts),
        "intact with --raw": sum(
            marked(text) == marked(each.text) for text, each in zip(texts, plain, strict=True)
        ),
        "intact": sum(marked(text) == marked(results[index].text) for index, text in enumerate(texts)),
        "decoded again": sum(
            any(len(decoding.requests) > 1 for decoding in answer.decodings) for answer in submission.answers
        ),
        "with a warning": sum(bool(result.warnings) for result in results.values()),
    }


@main.command()
@click.argument("bundle")
@click.argument("path")
def spans(bundle: str, path: str) -> None:
    """How often protection keeps every span, needs another attempt, or falls back."""
    with Generator.load(bundle) as generator:
        for name, count in asyncio.run(count_intact(generator, read_texts(InputFile(path), None))).items():
            click.echo(f"{name}: {count}")


if __name__ == "__main__":
    main()
