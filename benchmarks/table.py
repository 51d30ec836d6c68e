"""The headline table: eight workloads in FP32 and INT8, compared with CTranslate2 at the same precision.

python -m benchmarks.table TRAINED PLAIN BART --flan FLAN --json runs.json --chart docs/speed.svg

Each is a bundle with fp32 and int8: t5-base English-German with a drafter trained on Multi30k, the same
without one, bart-large-cnn, and flan-t5-base with the same prefix. `transformers` runs in FP32, in the first
run only.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import click
from matplotlib import rc_context
from matplotlib.figure import Figure
from sacrebleu import BLEU

from benchmarks.peers import Blockdraft, CTranslate2, Decoder, Transformers
from benchmarks.race import Record, load_on, race, report
from benchmarks.workload import read_inputs
from blockdraft import Options
from blockdraft.export.checks.parity import load_origin

CAPTIONS, NEWS, ARTICLES = "multi30k/test_2016_flickr.en", "wmt/newstest2013.en-de.en", "cnndm/articles.jsonl"
PRECISIONS = ("fp32", "int8")
OURS, PEER, BEAM, SLOW = "Blockdraft", "CTranslate2", "beam 5", "transformers"

Ratio = tuple[str, str, float]  # the workload, the column and the speed


def measure(
    name: str,
    bundle: str,
    texts: list[str],
    precision: str,
    *,
    beams: bool,
    slow: bool,
    batches: tuple[int, int] = (1, 1),
    num_beams: int = 1,
) -> Iterator[Ratio]:
    """`num_beams` is for every side. `beams` adds CTranslate2 at beam 5 as a side of its own."""
    with load_on("cpu", bundle, None, precision=precision) as generator:
        options = generator.tasks.checked(
            Options(raw=True, truncate=True, batch_size=batches[0], num_beams=num_beams)
        )
        peer = (load_origin(generator.bundle), generator, replace(options, batch_size=batches[1]))
        sides: dict[str, Decoder] = {OURS: Blockdraft(generator, options), PEER: CTranslate2(*peer)}
        if beams:
            sides[BEAM] = CTranslate2(*peer, beams=5)
        if slow and precision == "fp32":
            sides[SLOW] = Transformers(*peer)
        records = race(sides, texts, 1 if batches == (1, 1) else len(texts))
    click.echo(f"\n{name}: {report(generator, len(texts), batches[0], details(records, beams))}")
    for side, (row, column) in {
        PEER: (name, precision),
        BEAM: (f"{name}, against beam 5", precision),
        SLOW: (name, SLOW),
    }.items():
        if side in records:
            yield row, column, sum(records[side].seconds) / sum(records[OURS].seconds)


def details(records: dict[str, Record], with_bleu: bool) -> list[list[str]]:
    rows = [["", "Seconds", "Tokens a pass", f"Same ids as {PEER}", "BLEU"]]
    for name, record in records.items():
        outputs = [output.text for output in record.outputs]
        targets = read_inputs(CAPTIONS.removesuffix("en") + "de")[: len(outputs)]
        bleu = f"{BLEU().corpus_score(outputs, [targets]).score:.1f}" if with_bleu else ""
        rows.append(
            [
                name,
                f"{sum(record.seconds):.1f}",
                record.tokens_per_pass(),
                record.agreement(records[PEER]),
                bleu,
            ]
        )
    return rows


def draw(speeds: dict[str, dict[str, list[float]]], path: Path) -> None:
    with rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "same", "axes.spines.top": False, "axes.spines.right": False}
    ):
        axes = (figure := Figure(figsize=(8, 4.2), layout="constrained")).subplots()
        for offset, precision, colour in zip((-0.2, 0.2), PRECISIONS, ("#1565c0", "#d97706"), strict=True):
            medians = [median(columns[precision]) for columns in speeds.values()]
            bars = axes.barh(
                [row + offset for row in range(len(speeds))],
                medians,
                0.38,
                color=colour,
                label=precision.upper(),
            )
            axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="#555", linewidth=1)
        axes.set(yticks=range(len(speeds)), yticklabels=list(speeds), xlabel="Speed over CTranslate2")
        axes.invert_yaxis()
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})


@click.command(help=__doc__)
@click.argument("trained")
@click.argument("plain")
@click.argument("bart")
@click.option("--flan", help="It decodes the news too.")
@click.option("--transformers/--no-transformers", default=True)
@click.option("--runs", type=click.IntRange(min=0), default=3, show_default=True)
@click.option(
    "--json", "runs_file", type=click.Path(path_type=Path), help="Runs are added to what this file holds."
)
@click.option("--chart", type=click.Path(path_type=Path))
@click.option(
    "--lines",
    default=(60, 30, 30, 1000),
    type=(int, int, int, int),
    show_default=True,
    help="Captions, articles, news and the file.",
)
@click.option(
    "--beam-lines", default=(10, 30), type=(int, int), show_default=True, help="Articles and news, at beam 4."
)
@click.option(
    "--batches", default=(64, 128), type=(int, int), show_default=True, help="For the file: ours, theirs."
)
def main(
    trained: str,
    plain: str,
    bart: str,
    flan: str | None,
    transformers: bool,
    runs: int,
    runs_file: Path | None,
    chart: Path | None,
    lines: tuple[int, ...],
    beam_lines: tuple[int, ...],
    batches: tuple[int, int],
) -> None:
    ratios: list[Ratio] = json.loads(runs_file.read_text()) if runs_file and runs_file.exists() else []
    workloads = {
        "Captions": (trained, CAPTIONS, (1, 1), 1),
        "Articles": (bart, ARTICLES, (1, 1), 1),
        "News": (plain, NEWS, (1, 1), 1),
        "File": (trained, CAPTIONS, batches, 1),
        "Articles, beam 4 on both sides": (bart, ARTICLES, (1, 1), 4),
        "News, beam 4 on both sides": (plain, NEWS, (1, 1), 4),
        "News, flan-t5-base": (flan, NEWS, (1, 1), 1),
    }
    for _ in range(runs):
        is_first = transformers and not ratios
        for (name, (bundle, inputs, sizes, width)), count in zip(
            workloads.items(), (*lines, *beam_lines, lines[2] if flan else 0), strict=True
        ):
            for precision in PRECISIONS if count else ():
                texts, slow = read_inputs(inputs)[:count], is_first and name != "File" and width == 1
                ratios += measure(
                    name,
                    bundle,
                    texts,
                    precision,
                    beams=name == "Captions",
                    slow=slow,
                    batches=sizes,
                    num_beams=width,
                )
                if runs_file:
                    runs_file.write_text(json.dumps(ratios))
    speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row, column, speed in ratios:
        speeds[row][column].append(speed)
    click.echo(f"\n| Workload | FP32 | INT8 | FP32, over {SLOW} |\n| --- | --- | --- | --- |")
    for row, columns in speeds.items():
        click.echo(f"| {' | '.join([row, *(spread(columns[column]) for column in (*PRECISIONS, SLOW))])} |")
    if chart:
        draw(speeds, chart)


def spread(speeds: list[float]) -> str:
    extremes = f" ({min(speeds):.2f} to {max(speeds):.2f})" if len(speeds) > 1 else ""
    return f"{median(speeds):.2f}x{extremes}" if speeds else ""


if __name__ == "__main__":
    main()
