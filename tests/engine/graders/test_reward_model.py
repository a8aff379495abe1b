import pytest
import torch
from transformers import AutoModelForSequenceClassification

from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.generation.parsing import ParsedReply, openai_calls
from megatune_engine.graders import Completion, GradingContext, parse_grader, run_grader
from megatune_engine.spec import ModelSource
from testkit.tiny_models import seeded_model, tiny_config, tiny_tokenizer
from tests.engine.data.files import user
from tests.engine.data.toy_tokenizers import byte_tokenizer, trl_template

MOOD = {"type": "reward_model", "model": "mood", "input": "{{item.topic}}: {{sample.output_text}}"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    config = tiny_config("bert", id2label={0: "sad", 1: "glad"}, max_position_embeddings=32)
    model = seeded_model(config, AutoModelForSequenceClassification).eval()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model, {"mood": ModelSource(location=str(folder))}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.quick])])
def test_a_classifier_gives_its_labels_probability(encoder, device):
    model, sources = encoder
    replies = ["fine", "", "far too long for this model, which reads only its start"]
    completions = [Completion.of_text({"topic": "tea"}, reply) for reply in replies] + [
        Completion({}, "no topic")
    ]
    grader = parse_grader(MOOD | {"label": "glad"}, allow_python=False)
    *grades, unreadable = grader.grade(completions, GradingContext(sources, device))
    with torch.no_grad():
        rows = [torch.tensor([tiny_tokenizer().encode(f"tea: {reply}")[:32]]) for reply in replies]
        expected = [model(row).logits.softmax(-1)[0, 1].item() for row in rows]
    assert [grade.reward for grade in grades] == pytest.approx(
        expected, abs=1e-6 if device == "cpu" else 0.02
    )
    assert unreadable.failure == "invalid_variable"


def test_half_a_surrogate_pair_in_a_replys_json_is_graded_as_a_replacement_character(encoder):
    config = MOOD | {"label": "glad", "input": "{{sample.output_json.city}}"}
    completions = [Completion.of_text({}, reply) for reply in (r'{"city": "\ud800"}', r'{"city": "\ufffd"}')]
    grader = parse_grader(config, allow_python=False)
    broken, replaced = grader.grade(completions, GradingContext(encoder[1], "cpu"))
    assert (broken.reward, broken.error) == (pytest.approx(replaced.reward), None)


def test_a_score_that_is_not_finite_gives_no_reward(tmp_path):
    model = seeded_model(tiny_config(num_labels=1), AutoModelForSequenceClassification)
    model.score.weight.data[:] = torch.nan
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    models = {"mood": ModelSource(location=str(tmp_path))}
    grade = run_grader(
        parse_grader(MOOD, allow_python=False), {"topic": "tea"}, "a", models=models, device="cpu"
    )
    assert (grade.reward, grade.error) == (0, "The score of the reward model mood is not finite.")


def test_several_labels_need_a_choice(encoder):
    with pytest.raises(ConfigError, match="one of sad, glad"):
        run_grader(parse_grader(MOOD, allow_python=False), {"topic": ""}, "", models=encoder[1], device="cpu")


def test_a_wrong_label_is_refused_before_any_weights_are_read(encoder, tmp_path):
    encoder[0].config.save_pretrained(tmp_path)
    context = GradingContext({"mood": ModelSource(location=str(tmp_path))}, "cpu")
    parse_grader(MOOD | {"label": "glad"}, allow_python=False).check(context)
    with pytest.raises(ConfigError, match="one of sad, glad"):
        parse_grader(MOOD | {"label": "mad"}, allow_python=False).check(context)


def test_a_language_model_is_not_taken_for_a_reward_model(tiny_model_folder):
    models = {"mood": ModelSource(location=str(tiny_model_folder))}
    with pytest.raises(ModelError, match="neither a reward model nor"):
        run_grader(parse_grader(MOOD, allow_python=False), {}, "", models=models, device="cpu")


@pytest.mark.parametrize("template", ["qwen3", "phi3"])
def test_it_is_shown_the_answer_and_the_calls_but_not_the_reasoning(template, tmp_path):
    tokenizer = byte_tokenizer(trl_template(template))
    model = seeded_model(
        tiny_config(vocab_size=len(tokenizer), num_labels=1), AutoModelForSequenceClassification
    )
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    context = GradingContext({"judge": ModelSource(location=str(tmp_path))}, "cpu")
    calls = openai_calls([("tide", {"port": "Brest"})])
    reply = ParsedReply(text="Wait.", reasoning="Hmm.", tool_calls=calls)
    shown = tokenizer.decode(
        context.classifier("judge").encode_exchange([user("Tide?")], None, [reply.as_message()])
    )
    assert [word in shown for word in ("Wait.", "tide", "Brest", "Hmm.")] == [True, True, True, False]
    assert ("<tool_call>" in shown) == (template == "qwen3")

    unfinished = Completion({"messages": [user("Tide?")]}, ParsedReply(text="", reasoning="Hmm."))
    grader = parse_grader({"type": "reward_model", "model": "judge"}, allow_python=False)
    assert grader.grade([unfinished], context)[0].is_ungraded

    tide = {"role": "tool", "tool_call_id": "call_0", "content": "At six."}
    rollout = Completion(
        {"messages": [user("Tide?")]}, ParsedReply.of_text("Six."), [reply.as_message(), tide]
    )
    turns = [{"role": "assistant", "content": "Wait.", "tool_calls": calls}, tide]
    if template == "phi3":
        turns = [{"role": "assistant", "content": 'Wait.\ntide({"port": "Brest"})'}, user("At six.")]
    whole = [user("Tide?"), *turns, {"role": "assistant", "content": "Six."}]
    with torch.no_grad():
        expected = model.eval()(**tokenizer.apply_chat_template(whole, return_tensors="pt")).logits.item()
    assert grader.grade([rollout], context)[0].reward == pytest.approx(expected, abs=1e-5)
