"""How often protection keeps every span, needs another attempt, or falls back.

python -m benchmarks.protection BUNDLE examples/interface-strings.txt
"""

import asyncio
from collections import Counter

import click

from blockdraft import Generator, Options
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import read_texts
from blockdraft.text.documents import find_marks


def spans(text: str) -> Counter[str]:
    return Counter(text[mark.start : mark.end] for mark in find_marks(text))


async def measure(generator: Generator, texts: list[str]) -> dict[str, int]:
    plain = await generator.agenerate(texts, Options(raw=True))
    with await generator.prepare(texts) as submission:
        results = {index: last.result for index, last in submission.chunks()}
    return {
        "inputs": len(texts),
        "intact with --raw": sum(
            spans(text) == spans(each.text) for text, each in zip(texts, plain, strict=True)
        ),
        "intact": sum(spans(text) == spans(results[index].text) for index, text in enumerate(texts)),
        "decoded again": sum(
            any(len(decoding.requests) > 1 for decoding in answer.decodings) for answer in submission.answers
        ),
        "with a warning": sum(bool(result.warnings) for result in results.values()),
    }


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("path")
def main(bundle: str, path: str) -> None:
    with Generator.load(bundle) as generator:
        for name, count in asyncio.run(measure(generator, read_texts(InputFile(path), None))).items():
            click.echo(f"{name}: {count}")


if __name__ == "__main__":
    main()
