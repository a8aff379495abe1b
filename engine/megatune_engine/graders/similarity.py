"""How alike two texts are, from 0 to 1. Each library is imported when its metric is first used."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sized
from functools import cache, partial
from types import SimpleNamespace

from megatune_engine.graders.grades import GradingError
from megatune_engine.graders.limits import MAX_ALIGNED_PAIRS

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character counts as one.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)  # they only choose a glyph, as after an emoji


@cache
def _combining_marks() -> str:
    """Python's word characters leave these out, though in Hindi or Thai they are a word's vowels and tones."""
    characters = (chr(code) for code in range(0x10000) if code not in _VARIATION_SELECTORS)
    return "".join(each for each in characters if unicodedata.category(each) in ("Mn", "Mc"))


def _words(text: str) -> list[str]:
    letter, mark = rf"[^\W{_UNSPACED}]", f"[{_combining_marks()}]"
    # Any word character that the first branch does not take is one of an unspaced script.
    return re.findall(rf"{letter}+(?:{mark}+{letter}*)*|\w{mark}*", text.casefold())


def _without_case_or_punctuation(text: str) -> str:
    """Each character that is no part of a word becomes a space."""
    from rapidfuzz.utils import default_process

    if text.isascii():  # RapidFuzz is ten times as fast, but it would also take out combining marks
        return default_process(text)
    return re.sub(rf"[^\w{_combining_marks()}]|_", " ", text).lower().strip()


def _check_alignable(text: Sized, reference: Sized, metric: str, unit: str) -> None:
    """Aligning two texts takes time in proportion to the product of their lengths."""
    if len(text) * len(reference) > MAX_ALIGNED_PAIRS:
        raise GradingError(
            f"{metric} would align an input of {len(text):,} {unit} with a reference of {len(reference):,}, and "
            f"the limit on their product is {MAX_ALIGNED_PAIRS:,}. Use a metric that counts words, such as rouge_2.",
            "other",
        )


def _fuzzy_match(text: str, reference: str) -> float:
    from rapidfuzz import fuzz

    _check_alignable(text, reference, "fuzzy_match", "characters")
    # WRatio would give 0.855 to any text that shares one word, and so tell few replies apart.
    return fuzz.ratio(text, reference, processor=_without_case_or_punctuation) / 100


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
