"""The paper's table for bundles of one checkpoint with drafters: tokens a pass, BLEU and speed.

python -m benchmarks.drafters multi30k/test_2016_flickr.en multi30k/test_2016_flickr.de step block
"""

from dataclasses import replace
from pathlib import Path

import click
from sacrebleu import BLEU

from benchmarks.peers import Blockdraft, CTranslate2, Decoder
from benchmarks.race import device_flag, load_on, race, report
from benchmarks.workload import read_inputs
from blockdraft import Options
from blockdraft.export.checks.parity import load_origin

GREEDY, BEAM, PLAIN = "CTranslate2, greedy", "CTranslate2, beam 5", "Blockdraft, plain"
RELAXED = ((3, 1), (5, 3))


@click.command(help=__doc__)
@click.argument("sources")
@click.argument("references")
@click.argument("bundles", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--limit", type=click.IntRange(min=1))
@click.option("--block-size", type=click.IntRange(min=1), default=8, show_default=True)
@click.option("--batch-size", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--threads", type=click.IntRange(min=1))
@device_flag
@click.option("--exact-only", is_flag=True, help="Leave out beam search and relaxed verification.")
def main(
    sources: str,
    references: str,
    bundles: tuple[Path, ...],
    limit: int | None,
    block_size: int,
    batch_size: int,
    threads: int | None,
    device: str,
    exact_only: bool,
) -> None:
    texts, targets = read_inputs(sources)[:limit], read_inputs(references)[:limit]
    options = Options(raw=True, drafter="model", truncate=True, batch_size=batch_size)
    generators = {path.name: load_on(device, str(path), threads) for path in bundles}
    first = generators[bundles[0].name]
    peer = (load_origin(first.bundle), first, options)
    sides: dict[str, Decoder] = {GREEDY: CTranslate2(*peer)}
    if not exact_only:
        sides[BEAM] = CTranslate2(*peer, beams=5)
    sides[PLAIN] = Blockdraft(first, replace(options, drafter="none"))
    for name, generator in generators.items():
        fixed = replace(options, block_size=block_size)
        sides[f"{name}, exact, adaptive block"] = Blockdraft(generator, options)
        sides[f"{name}, exact"] = Blockdraft(generator, fixed)
        for beta, tau in () if exact_only else RELAXED:
            sides[f"{name}, ({beta}, {tau})"] = Blockdraft(generator, replace(fixed, beta=beta, tau=tau))
    records, bleu = race(sides, texts, batch_size), BLEU()
    baselines = {"Over greedy": GREEDY} | ({} if exact_only else {"Over beam 5": BEAM})
    table = [["", "Tokens a pass", "BLEU", *baselines, "Same ids as plain"]]
    for name, record in records.items():
        score = bleu.corpus_score([output.text for output in record.outputs], [targets]).score
        speeds = [record.speed_over(records[baseline]) for baseline in baselines.values()]
        table.append(
            [name, record.tokens_per_pass(), f"{score:.1f}", *speeds, record.agreement(records[PLAIN])]
        )
    click.echo(report(first, len(texts), batch_size, table))
    click.echo(f"\nBlock {block_size} unless adaptive. sacreBLEU {bleu.get_signature()}")


if __name__ == "__main__":
    main()
