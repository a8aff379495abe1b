"""How alike two texts are, from 0 to 1. Each library is imported when its metric is first used."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sized
from functools import partial
from types import SimpleNamespace

from megatune_engine.graders.grades import GradingError
from megatune_engine.graders.limits import MAX_ALIGNED_PAIRS

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _check_alignable(text: Sized, reference: Sized, metric: str, unit: str) -> None:
    """Aligning two texts takes time in proportion to the product of their lengths."""
    if len(text) * len(reference) > MAX_ALIGNED_PAIRS:
        raise GradingError(
            f"{metric} would align an input of {len(text):,} {unit} with a reference of {len(reference):,}, and "
            f"the limit on their product is {MAX_ALIGNED_PAIRS:,}. Use a metric that counts words, such as rouge_2.",
            "other",
        )


def _fuzzy_match(text: str, reference: str) -> float:
    from rapidfuzz import fuzz, utils

    _check_alignable(text, reference, "fuzzy_match", "characters")
    # WRatio would give 0.855 to any text that shares one word, and so tell few replies apart.
    return fuzz.ratio(text, reference, processor=utils.default_process) / 100


def _cosine(text: str, reference: str) -> float:
    ours, theirs = Counter(_words(text)), Counter(_words(reference))
    norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
    return min(1.0, sum(count * theirs[word] for word, count in ours.items()) / norms) if norms else 0.0


def _bleu(text: str, reference: str) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    # Unsmoothed, a reply with no matching 4-gram gets 0, and a group of such replies teaches nothing.
    smoothing = SmoothingFunction().method1
    return sentence_bleu([_words(reference)], _words(text), smoothing_function=smoothing, auto_reweigh=True)


def _gleu(text: str, reference: str) -> float:
    from nltk.translate.gleu_score import sentence_gleu

    return sentence_gleu([_words(reference)], _words(text))


def _meteor(text: str, reference: str) -> float:
    from nltk.translate.meteor_score import single_meteor_score

    no_synonyms = SimpleNamespace(synsets=lambda word: [])  # WordNet would be a download at run time
    return single_meteor_score(_words(reference), _words(text), wordnet=no_synonyms)


def _rouge(kind: str, text: str, reference: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops every letter outside ASCII.
    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=_words))
    return scorer.score(reference, text)[kind].fmeasure


def _rouge_l(text: str, reference: str) -> float:
    from rapidfuzz.distance import Indel

    # It equals the F-measure, for which rouge-score would hold a table of words x words.
    ours, theirs = _words(text), _words(reference)
    _check_alignable(ours, theirs, "rouge_l", "words")
    return Indel.normalized_similarity(ours, theirs) if ours else 0.0


METRICS: dict[str, Callable[[str, str], float]] = {
    "cosine": _cosine,
    "fuzzy_match": _fuzzy_match,
    "bleu": _bleu,
    "gleu": _gleu,
    "meteor": _meteor,
    **{f"rouge_{n}": partial(_rouge, f"rouge{n}") for n in range(1, 6)},
    "rouge_l": _rouge_l,
}
