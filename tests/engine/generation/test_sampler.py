import pytest
import torch

from megatune_engine.errors import CapacityError
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.requests import Request
from megatune_engine.generation.sampler import Sampler
from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.slot_cache import SlotCache
from megatune_engine.generation.slot_decoder import SlotDecoder
from megatune_engine.reports import Message
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import open_streams
from testkit.loaded_models import ignore
from testkit.plain_pytorch import CPU, store_for
from testkit.tiny_models import FAMILIES, tiny_model

SAMPLING = Sampling(stop_token_ids=tuple(range(4, 30)), temperature=0.7)
PROMPTS = [tuple(range(40, 49)), (90, 91), tuple(range(100, 105))]
REQUESTS = [
    Request(prompt, 9 - row, 10 * row + copy) for row, prompt in enumerate(PROMPTS) for copy in range(3)
]


def generate(model, requests=REQUESTS, device="cpu", budget=None, streams=None):
    reports, (skeleton, store), streams = [], store_for(model), streams or open_streams(device)
    sampler = Sampler(InferenceModel(skeleton, streams.device), reports.append, budget)
    replies = sampler.generate(WeightFeed(store, streams), requests, SAMPLING)
    streams.close()
    return replies, " ".join(report.text for report in reports if isinstance(report, Message))


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def assert_log_probs_are_the_models(model, requests, replies, tolerance=1e-4):
    for request, reply in zip(requests, replies, strict=True):
        with torch.no_grad():
            logits = (
                model(torch.tensor([[*request.prompt, *reply.tokens]]), use_cache=False).logits[0].float()
            )
        log_probs = (logits[len(request.prompt) - 1 : -1] / SAMPLING.temperature).log_softmax(-1)
        expected = log_probs.gather(-1, torch.tensor(reply.tokens)[:, None])[:, 0]
        assert reply.log_probs == pytest.approx(expected.tolist(), abs=tolerance)


def weight_bytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


@pytest.mark.parametrize("family", [*FAMILIES, "mamba", "mamba2", "lfm2", "bloom"])
def test_batched_log_probs_are_those_of_each_row_alone(family):
    # Llama 4 counts padding towards an attention temperature that starts to rise at this position.
    model = tiny_model(family, **({"floor_scale": 8192} if family == "llama4_text" else {}))
    replies, said = generate(model)
    assert_log_probs_are_the_models(model, REQUESTS, replies)
    assert ("padded batches" in said) == (family in ("llama4_text", "bloom"))


def test_replies_end_at_a_stop_token_or_at_their_own_limit():
    replies, _ = generate(tiny_model())
    assert {reply.stopped for reply in replies} == {True, False}
    for request, reply in zip(REQUESTS, replies, strict=True):
        stops = [token in SAMPLING.stop_token_ids for token in reply.tokens]
        assert stops == [False] * (len(stops) - 1) + [reply.stopped]
        assert reply.stopped or len(stops) == request.max_new_tokens


def test_a_reply_depends_on_its_seed_and_not_on_its_batch():
    model = tiny_model()
    together = tokens_of(generate(model)[0])
    assert together == [generate(model, [request])[0][0].tokens for request in REQUESTS]
    assert len(set(map(tuple, together))) == len(REQUESTS)


@pytest.mark.parametrize(
    ("device", "share"),
    [
        *(("cpu", share) for share in (0.3, 0.55, 0.8)),
        *(pytest.param("cuda:0", share, marks=pytest.mark.cuda) for share in (0.3, 0.8)),
        pytest.param("cuda:0", 0.55, marks=[pytest.mark.cuda, pytest.mark.quick]),
    ],
)
def test_a_model_that_does_not_fit_streams_and_gives_the_same_replies(device, share):
    model = tiny_model(num_hidden_layers=13, intermediate_size=512)
    replies, said = generate(model, device=device, budget=int(share * weight_bytes(model)))
    assert "streams" in said
    assert_log_probs_are_the_models(model, REQUESTS, replies)


@pytest.mark.parametrize("family", ["llama", "bloom"], ids=["in slots", "padded"])
def test_a_cache_that_does_not_fit_runs_fewer_replies_at_once(family, monkeypatch):
    model, sizes, pick = tiny_model(family), [], Sampling.pick
    expected = tokens_of(generate(model)[0])
    monkeypatch.setattr(
        Sampling, "pick", lambda self, logits, draws: sizes.append(len(logits)) or pick(self, logits, draws)
    )
    assert tokens_of(generate(model, budget=weight_bytes(model) + 130_000)[0]) == expected
    assert 1 < max(sizes) < len(REQUESTS)


def test_short_requests_do_not_wait_for_the_few_slots_that_a_long_one_allows(monkeypatch):
    model, runs, run = tiny_model(), [], Sampler._run
    monkeypatch.setattr(
        Sampler, "_run", lambda self, queue, size, *rest: runs.append(size) or run(self, queue, size, *rest)
    )
    requests = [*REQUESTS, Request(PROMPTS[0], 300)]
    replies, _ = generate(model, requests, budget=weight_bytes(model) + 400_000)
    assert runs == [2, 8]
    assert_log_probs_are_the_models(model, requests, replies)


def test_running_out_of_memory_halves_the_batch_and_says_so(monkeypatch):
    model, advance = tiny_model(), SlotDecoder.advance
    expected = tokens_of(generate(model)[0])

    def advance_in_little_memory(self, tokens):
        if len(tokens) > 4:
            raise torch.OutOfMemoryError
        return advance(self, tokens)

    monkeypatch.setattr(SlotDecoder, "advance", advance_in_little_memory)
    replies, said = generate(model)
    assert tokens_of(replies) == expected
    assert "batches of 4" in said


def test_a_fault_in_the_slots_is_found_and_the_model_generates_without_them(monkeypatch):
    monkeypatch.setattr(SlotCache, "fill", lambda *_: None)
    replies, said = generate(model := tiny_model())
    assert "padded batches" in said
    assert "logits would be off" in said
    assert_log_probs_are_the_models(model, REQUESTS, replies)


def test_a_mask_whose_window_the_cache_lacks_is_found_however_wide_the_window():
    model = tiny_model("mistral", window=1000)
    model.config.layer_types = ["full_attention"] * 4
    assert "different windows" in generate(model)[1]


def test_the_size_of_a_batch_does_not_follow_small_changes_in_free_memory(monkeypatch):
    model = InferenceModel(store_for(tiny_model())[0], CPU)
    model.device = torch.device("cuda")
    free = iter([10**7, 10**7 - 10**5, 10**7 + 10**5, 10**6])
    monkeypatch.setattr("megatune_engine.generation.budget.free_gpu_bytes", lambda device: next(free))
    sampler = Sampler(model, ignore)
    first, *later, crowded = (sampler.placement_for(REQUESTS).working_bytes for _ in range(4))
    assert later == [first, first]
    assert crowded == first - 9 * 10**6


def test_no_room_for_one_reply_is_a_capacity_error():
    with pytest.raises(CapacityError, match="shorter prompts"):
        generate(tiny_model(), budget=1000)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.quick),
        "qwen2",
        "gpt2",
        "qwen3_moe",
        "gemma2",
        "deepseek_v3",
        "qwen3_5_text",
        "gpt_oss",
    ],
)
def test_on_the_gpu_log_probs_are_the_models_and_memory_comes_back(family):
    model, cuda = tiny_model(family), "cuda:0"
    generate(model, device=cuda)
    allocated = torch.cuda.memory_allocated()
    replies, said = generate(model, device=cuda)
    assert_log_probs_are_the_models(model, REQUESTS, replies, tolerance=1e-3)
    assert torch.cuda.memory_allocated() == allocated
    assert "padded batches" not in said
    assert family not in ("llama", "gemma2", "qwen3_5_text") or said == ""
