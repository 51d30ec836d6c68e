"""Scores out of 100, from sacreBLEU and rouge-score."""

from collections.abc import Callable
from statistics import mean, mode

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from blockdraft.bundle.manifest import Manifest
from blockdraft.text.instructions import purpose_of


def _rouge_l(outputs: list[str], references: list[str]) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import
    from rouge_score.tokenizers import DefaultTokenizer

    scorer = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
    return 100 * float(mean(score["rougeL"].fmeasure for score in map(scorer.score, references, outputs)))


METRICS: dict[str, Callable[[list[str], list[str]], float]] = {
    "bleu": lambda outputs, references: BLEU(force=True).corpus_score(outputs, [references]).score,
    "chrf": lambda outputs, references: CHRF().corpus_score(outputs, [references]).score,
    "rouge": _rouge_l,
}


def default_metrics(manifest: Manifest, sources: list[str]) -> list[str]:
    """Return the metrics for most of these sources. The main one is first: chrF is less noisy than BLEU."""
    kind = mode(purpose_of(manifest, source).kind for source in sources)
    return ["rouge", "chrf"] if kind == "summarisation" else ["chrf", "bleu"]
