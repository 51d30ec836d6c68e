"""Scores out of 100, from sacreBLEU and rouge-score, and the word error rate from jiwer."""

import unicodedata
from collections.abc import Callable
from statistics import mean, mode

import jiwer
import regex
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from blockdraft.bundle.manifest import Manifest
from blockdraft.text.instructions import purpose_of

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}"
# In a script that is written without spaces, each character counts as a word.
_WORD = regex.compile(rf"[[{_UNSPACED}]--\p{{P}}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)
_APOSTROPHES = regex.compile("['\u2019]")


def _rouge_l(outputs: list[str], references: list[str]) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import
    from rouge_score.tokenizers import DefaultTokenizer

    scorer = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
    return 100 * float(mean(score["rougeL"].fmeasure for score in map(scorer.score, references, outputs)))


def _word_error_rate(outputs: list[str], references: list[str]) -> float:
    """Case and punctuation do not count."""

    def words(text: str) -> str:
        return " ".join(_WORD.findall(_APOSTROPHES.sub("", unicodedata.normalize("NFKC", text).casefold())))

    return 100 * float(jiwer.wer(list(map(words, references)), list(map(words, outputs))))


METRICS: dict[str, Callable[[list[str], list[str]], float]] = {
    "bleu": lambda outputs, references: BLEU(force=True).corpus_score(outputs, [references]).score,
    "chrf": lambda outputs, references: CHRF().corpus_score(outputs, [references]).score,
    "rouge": _rouge_l,
    "wer": _word_error_rate,
}


def quality_loss(metric: str, exact: float, other: float) -> float:
    """Return by how many points `other` is worse. Only in WER is a higher figure worse."""
    return other - exact if metric == "wer" else exact - other


def default_metrics(manifest: Manifest, sources: list[str]) -> list[str]:
    """Return the metrics for most of these sources. The main one is first: chrF is less noisy than BLEU."""
    if manifest.speech:
        return ["wer"]
    kind = mode(purpose_of(manifest, source).kind for source in sources)
    return ["rouge", "chrf"] if kind == "summarisation" else ["chrf", "bleu"]
