import pytest

from megatune_engine.graders import Completion, GradingContext, parse_grader, run_grader
from megatune_engine.graders.similarity import METRICS

TEXTS = {"input": "{{sample.output_text}}", "reference": "{{item.answer}}"}


def grade(config, reply, answer):
    return run_grader(parse_grader(TEXTS | config, allow_python=False), {"answer": answer}, reply, models={})


def similarity(metric, reply, answer):
    return grade({"type": "text_similarity", "evaluation_metric": metric}, reply, answer).reward


@pytest.mark.parametrize(
    ("operation", "rewards"),
    [("eq", [1, 0, 0, 0]), ("ne", [0, 1, 1, 1]), ("like", [1, 1, 0, 0]), ("ilike", [1, 1, 1, 0])],
)
def test_string_check_operations(operation, rewards):
    config = {"type": "string_check", "operation": operation}
    assert [
        grade(config, reply, "Paris").reward for reply in ["Paris", "In Paris.", "PARIS", "Par"]
    ] == rewards


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "answer",
    ["the quick brown fox jumps over a lazy dog", "быстрая лиса прыгает через ленивую собаку зимой"],
)
def test_similarity_orders_replies_in_any_alphabet(metric, answer):
    partly = " ".join([*answer.split()[:6], "zzz", "qqq", "www"])
    same, near, empty = (similarity(metric, reply, answer) for reply in [answer, partly, ""])
    assert 1 >= same > 0.99
    assert same > near > empty == 0


def test_similarity_gives_the_textbook_values():
    assert similarity("rouge_1", "the cat sat", "the cat ran away") == pytest.approx(4 / 7)
    assert similarity("rouge_l", "a c b", "a b c") == pytest.approx(2 / 3)
    assert similarity("rouge_l", "a c " * 25_000, "a b c d " * 25_000) == pytest.approx(2 / 3)
    assert similarity("cosine", "a a b", "a c") == pytest.approx(2 / 10**0.5)
    assert similarity("fuzzy_match", "a x", "A bcdef") == pytest.approx(4 / 10)
    assert similarity("bleu", "yes", "Yes") == pytest.approx(1)
    assert similarity("rouge_1", "我喜欢猫", "我喜欢狗") == pytest.approx(3 / 4)


@pytest.mark.parametrize("metric", ["cosine", "fuzzy_match", "bleu", "gleu", "rouge_1", "rouge_l"])
@pytest.mark.parametrize(
    ("word", "other"), [("दिन", "दान"), ("ป่า", "ป้า"), ("cafe\u0301", "cafe")], ids=["Hindi", "Thai", "accent"]
)
def test_similarity_tells_apart_words_that_differ_only_in_a_combining_mark(metric, word, other):
    assert similarity(metric, word, word) == pytest.approx(1)
    assert similarity(metric, word, other) < 0.9


def test_a_combining_mark_stays_in_its_word_and_an_emoji_is_no_word():
    assert similarity("rouge_1", "हिन्दी भाषा", "हिन्दी") == pytest.approx(2 / 3)
    assert similarity("rouge_1", "น้ำดี", "น้ำ") == pytest.approx(4 / 5)
    for metric in ("rouge_1", "fuzzy_match"):
        assert similarity(metric, "Yes \u2764\ufe0f", "yes") == 1


def test_math_answer_compares_final_answers_by_value():
    cases = [
        ("3 + 4 = 7, so she has 72 clips.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("She has 72, so 24.", "#### 72", 0),
        ("The answer is $1,250.", 1250, 1),
        ("1250", "#### 1,250", 1),
        (r"It is \boxed{\frac{1}{2}} after 3 tries", "0.5", 1),
        (r"So $\sqrt{12}$.", r"2\sqrt{3}", 1),
        ("2", r"2\sqrt{3}", 0),
        ("#### -3", "The result is -3.", 1),
        ("3", "-3", 0),
        ("To find 17 + 3, we need to", 20, 0),
        ("$17 + 3 = 20$", 20, 1),
        ("$x = 17 + 3$", 20, 0),
        ("It is 40 / 2", 20, 0),
        ("It is 1.5 * 3", 4.5, 0),
        ("It is -3/4", -0.75, 1),
        ("It is 25%", 25, 1),
        (r"$\{1, 2\}$ or $\begin{pmatrix} 1 \\ 2 \end{pmatrix}$", 0.5, 0),
        (r"<think>\boxed{4}, or 5?</think> It is 5.", "4", 0),
        (r"<think>\boxed{5}, or 4?</think> It is 4.", "4", 1),
        (r"\boxed{4}</think> I give up.", "4", 0),
        (r"<think>It may be \boxed{4}", "4", 0),
        ("[THINK]#### 5[/THINK]4", r"<think>\boxed{5}?</think> 4", 1),
        ("I do not know.", "4", 0),
        ("", "4", 0),
        ("4", "no number here", 0),
    ]
    grader = parse_grader({"type": "math_answer", "reference": "{{item.answer}}"}, allow_python=False)
    completions = [Completion.of_text({"answer": answer}, reply) for reply, answer, _ in cases]
    *grades, unanswerable = grader.grade(completions, GradingContext({}, "cpu"))
    assert [(g.reward, g.error) for g in grades] == [(reward, None) for *_, reward in cases[:-1]]
    assert "holds no mathematical answer" in unanswerable.error
