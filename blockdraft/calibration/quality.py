"""Scores out of 100, from sacreBLEU and rouge-score."""

from collections.abc import Callable
from statistics import mean

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF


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


def default_metrics(sources: list[str], outputs: list[str]) -> list[str]:
    """The first is the primary metric: chrF is less noisy than BLEU on few sentences."""
    summarises = 3 * sum(map(len, outputs)) < sum(map(len, sources))
    return ["rouge", "chrf"] if summarises else ["chrf", "bleu"]
