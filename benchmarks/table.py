"""The main table of docs/performance.md: each workload beside CTranslate2, on all of this machine's cores.

python -m benchmarks.table FOLDER

It first makes the bundles that FOLDER lacks, and trains the captions' drafter. With --revision, that revision
makes them, so that it can read them too, and is timed as one more side.
"""

import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.peers import ROOT, CTranslate2, Decoder, Process, installed
from benchmarks.race import load_on, markdown, race
from benchmarks.shapes import MARIAN, NLLB
from benchmarks.workload import find_inputs, read_inputs
from blockdraft import Options
from blockdraft.engines.native.program import instruction_set
from blockdraft.engines.processor import cpu_name
from blockdraft.engines.threads import available_threads
from blockdraft.export.checks.parity import load_origin

CAPTIONS, NEWS, ARTICLES = "multi30k/test_2016_flickr.en", "wmt/newstest2013.en-de.en", "cnndm/articles.jsonl"
SHAPES = {"marian": MARIAN, "nllb": NLLB}
EXPORTS = {
    "t5": ["google-t5/t5-base", "--task=translation_en_to_de"],
    "trained": ["google-t5/t5-base", "--task=translation_en_to_de"],
    "flan": ["google/flan-t5-base", "--prefix=translate English to German: "],
    "bart": ["facebook/bart-large-cnn"],
}
TRAINING_MINUTES = 14


class Workload(NamedTuple):
    name: str
    bundle: str
    inputs: str | None  # A shape makes its own.
    count: int
    beams: int = 1
    batches: tuple[int, int] = (1, 1)  # These are ours and CTranslate2's.

    @property
    def precisions(self) -> list[str]:
        return ["fp32"] if self.bundle in SHAPES else ["fp32", "int8"]

    @property
    def drafts(self) -> bool:
        return self.beams == 1 and self.bundle not in SHAPES


WORKLOADS = [
    Workload("News, t5-base", "t5", NEWS, 50),
    Workload("News, t5-base, beam 4", "t5", NEWS, 30, beams=4),
    Workload("News, flan-t5-base", "flan", NEWS, 25),
    Workload("Captions, t5-base, trained drafter", "trained", CAPTIONS, 80),
    Workload("Articles, bart-large-cnn", "bart", ARTICLES, 10),
    # These two batch sizes were chosen on Multi30k's validation set.
    Workload("A file of captions, trained drafter", "trained", CAPTIONS, 1000, batches=(64, 128)),
    Workload("Marian's shape, random weights", "marian", None, 30),
    Workload("Marian's shape, random weights, beam 4", "marian", None, 30, beams=4),
    Workload("Marian's shape, random weights, batch 32", "marian", None, 384, batches=(32, 32)),
    Workload("NLLB-600M's shape, random weights", "nllb", None, 8),
    Workload("NLLB-600M's shape, random weights, beam 4", "nllb", None, 8, beams=4),
    Workload("NLLB-600M's shape, random weights, batch 32", "nllb", None, 128, batches=(32, 32)),
]


def make_bundle(name: str, folder: Path, blockdraft: Callable[..., object]) -> None:
    unfinished = folder.with_suffix(".unfinished")
    if name in SHAPES:
        blockdraft("export", SHAPES[name].checkpoint(), "-o", unfinished)
    else:
        blockdraft("export", *EXPORTS[name], "--precision=fp32,int8", "-o", unfinished)
    if name == "trained":
        sources, targets = (find_inputs(f"multi30k/train.{ending}") for ending in ("en", "t5-base.de"))
        if not (sources and targets):
            raise click.ClickException("Multi30k's training set is not under $BLOCKDRAFT_DATA/data.")
        files = ["--sources", sources.resolve(), "--targets", targets.resolve()]
        blockdraft("train", unfinished, "--kind=step", f"--minutes={TRAINING_MINUTES}", *files)
    unfinished.rename(folder)


def measure(workload: Workload, bundle: Path, precision: str, earlier: Path | None) -> list[str]:
    """Return a row of the table. Each side has a fresh process, so no row or side affects another."""
    count, (ours, theirs) = workload.count, workload.batches
    texts = read_inputs(workload.inputs)[:count] if workload.inputs else SHAPES[workload.bundle].inputs(count)
    # Sides take turns on parts of a file. Sorted first, it gives each the batches that it would make.
    if ours > 1:
        texts.sort(key=len)
    settings = {"truncate": True, "batch_size": ours, "num_beams": workload.beams}
    plain, default = settings | {"drafter": "none"}, "drafted" if workload.drafts else "plain"
    with ExitStack() as stack:
        with load_on("cpu", str(bundle), None, precision=precision) as generator:
            options = replace(generator.tasks.checked(Options(raw=True, **settings)), batch_size=theirs)
            peer = CTranslate2(stack, load_origin(generator.bundle), generator, options)
        sides: dict[str, Decoder] = {"peer": peer}
        sides["plain"] = Process(stack, ROOT, bundle, precision, plain)
        if workload.drafts:
            sides["drafted"] = Process(stack, ROOT, bundle, precision, settings)
        if earlier:
            sides["earlier"] = Process(
                stack, earlier, bundle, precision, settings if workload.inputs else plain
            )
        records = race(sides, texts, 2 * theirs if ours != theirs else ours)
    best = records[default]
    if best.agreement(records["plain"]) != best.agreement(best):
        raise click.ClickException(f"Drafting changed an output of: {workload.name}, in {precision}.")
    return [
        workload.name,
        precision.upper(),
        f"{1000 * sum(best.seconds) / len(texts):,.0f}",
        records["plain"].speed_over(records["peer"]),
        best.speed_over(records["plain"]) if workload.drafts else "",
        best.speed_over(records["peer"]),
        best.agreement(records["peer"]),
        *([best.speed_over(records["earlier"]), best.agreement(records["earlier"])] if earlier else []),
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--revision", help="A git revision, or a checkout whose kernels are built.")
@click.option("--only", multiple=True, help="Run the workloads whose names contain this.")
@click.option(
    "--share", type=click.FloatRange(0, min_open=True), default=1, help="Scale the numbers of inputs."
)
def main(folder: Path, revision: str | None, only: tuple[str, ...], share: float) -> None:
    workloads = [each for each in WORKLOADS if not only or any(part in each.name for part in only)]
    header = ["Workload", "Precision", "ms an input", "Engine", "Drafting", "Over CTranslate2", "Its ids"]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        earlier = installed(stack, revision) if revision else None

        def blockdraft(*arguments: str) -> None:
            command = [sys.executable, "-m", "blockdraft", *arguments]
            subprocess.run(command, cwd=earlier or ROOT, stdout=sys.stderr, check=True)

        for name in dict.fromkeys(workload.bundle for workload in workloads):
            if not (folder / name).exists():
                make_bundle(name, folder / name, blockdraft)
        click.echo(f"{cpu_name()}, {instruction_set()}, {available_threads()} threads\n")
        click.echo(markdown([header + [f"Over {revision}", "Its ids"] * bool(revision)]))
        for workload in workloads:
            scaled = workload._replace(count=max(round(workload.count * share), 1))
            for precision in workload.precisions:
                click.echo(f"| {' | '.join(measure(scaled, folder / workload.bundle, precision, earlier))} |")


if __name__ == "__main__":
    main()
