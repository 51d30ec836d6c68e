"""Findings as tables, for the terminal and the HTML report alike."""

from collections.abc import Iterator
from typing import NamedTuple

from blockdraft.calibration.findings import Drafting, Findings, Search

METRIC_NAMES = {"bleu": "BLEU", "chrf": "chrF", "rouge": "ROUGE-L", "wer": "WER"}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    note: str = ""

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in self.rows
        ]
        return "\n".join([self.title, *lines, self.note]).strip()


def all_tables(findings: Findings) -> Iterator[Table]:
    yield precision_table(findings)
    for drafting in findings.drafting:
        yield cost_table(drafting)
        yield drafting_table(drafting)
    if findings.search is not None:
        yield search_table(findings.search)


def precision_table(findings: Findings) -> Table:
    first = findings.precisions[0]
    header = [
        "",
        "Same tokens",
        "Same outputs",
        "Consistent",
        *(METRIC_NAMES[metric] for metric in first.scores),
        "Higher-precision layers",
    ]
    rows = [
        [
            fidelity.precision,
            f"{fidelity.token_agreement:.1%}",
            f"{fidelity.same_outputs:.0%}",
            f"{round(fidelity.steady_outputs * fidelity.steady_samples)} of {fidelity.steady_samples}",
            *(f"{score:.1f}" for score in fidelity.scores.values()),
            str(len({*fidelity.fp32_sites, *fidelity.unquantised})),
        ]
        for fidelity in findings.precisions
    ]
    truth = "the references" if findings.has_references else f"the output of {findings.baseline}"
    note = f"Scores are against {truth}. Consistent: batched drafting matches plain decoding at batch 1."
    return Table(
        f"Precisions beside {findings.baseline}, on {first.samples} samples, run on the CPU",
        [header, *rows],
        note,
    )


def cost_table(drafting: Drafting) -> Table:
    costs = drafting.costs
    rows = [["Rows", *(f"Width {width}" for width in costs.widths), *["Drafter"] * bool(costs.drafter)]]
    for index, count in enumerate(costs.rows):
        times = [*costs.passes[index], *(costs.drafter or [])[index : index + 1]]
        rows.append([str(count), *(f"{ms:.1f}" for ms in times)])
    return Table(f"Milliseconds a pass on {drafting.setup}", rows)


def drafting_table(drafting: Drafting) -> Table:
    rows = [
        [
            trial.name,
            f"{trial.speed_up:.2f}x",
            f"{trial.tokens_per_second:.0f}",
            f"{trial.tokens_per_pass:.2f}",
        ]
        for trial in drafting.trials
    ]
    title = f"Drafting in {drafting.setup.precision}, on {drafting.samples} samples at batch 1"
    return Table(title, [["", "Speed", "Tokens a second", "Tokens a pass"], *rows], drafting.verdict)


def search_table(search: Search) -> Table:
    rows = [
        [
            stage,
            str(trial.beta),
            f"{trial.tau:g}",
            str(trial.samples),
            f"{trial.speed_up:.2f}x",
            f"{trial.loss:.2f}",
        ]
        for stage, trials in (("search", search.searched), ("confirmation", search.confirmations))
        for trial in trials
    ]
    header = ["", "Beta", "Tau", "Samples", "Speed over exact", f"{METRIC_NAMES[search.metric]} loss"]
    return Table(f"Relaxed verification in {search.precision}", [header, *rows], search.verdict)
