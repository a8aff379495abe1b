import pytest
import torch

from megatune_engine.generation.decoder import PaddedDecoder
from megatune_engine.generation.requests import Request
from megatune_engine.generation.scheduler import Scheduler
from megatune_engine.generation.slot_decoder import SlotDecoder
from testkit.plain_pytorch import CPU
from testkit.tiny_models import tiny_model
from tests.engine.generation.test_sampler import SAMPLING, assert_log_probs_are_the_models

# Prompts and replies are both shorter and longer than the tiny models' window of 4, and some prompts repeat.
REQUESTS = [Request(tuple(range(40, 41 + n // 2 * 5 % 9)), 1 + n * 7 % 12, seed=n) for n in range(14)]
KINDS_OF_CACHE = [
    *("llama", "gpt2", "mistral", "gemma2", "gemma4_text", "gpt_oss", "deepseek_v3"),
    *("qwen3_5_text", "lfm2", "mamba2", "falcon_h1"),
]
CUDA = torch.device("cuda:0")


def decoding_model(family, **overrides):
    model = tiny_model(family, **overrides).eval()
    if family == "gemma2":
        model.set_attn_implementation("eager")  # the others ignore its soft cap
    return model


def in_slots(model, size, graphed=True):
    return SlotDecoder(model, model.device, slots=size, length=21, graphed=graphed)


def run(decoder, size, requests=REQUESTS):
    """The replies, and the number of passes."""
    scheduler, passes = Scheduler(decoder, SAMPLING, size), 0
    replies = [scheduler.submit(request) for request in requests]
    while scheduler.unfinished:
        scheduler.step()
        passes += 1
    return replies, passes


@pytest.mark.parametrize("graphed", [True, False], ids=["free slots idle", "rows move up"])
@pytest.mark.parametrize("family", KINDS_OF_CACHE)
def test_replies_in_refilled_slots_have_the_models_log_probs(family, graphed):
    model = decoding_model(family)
    replies, _ = run(in_slots(model, 4, graphed), 4)
    assert_log_probs_are_the_models(model, REQUESTS, replies)


def test_refilling_gives_the_same_replies_in_fewer_passes():
    model = decoding_model("llama")
    requests = [Request((40, 41 + n), 19 if n % 4 == 0 else 2, seed=n) for n in range(16)]
    refilled, few = run(in_slots(model, 4), 4, requests)
    padded, many = run(PaddedDecoder(model, CPU), 4, requests)
    assert [reply.tokens for reply in refilled] == [reply.tokens for reply in padded]
    assert few < many


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.cuda)])
def test_requests_may_arrive_while_others_run(device):
    model = decoding_model("qwen3_5_text").to(device)
    scheduler, replies = Scheduler(in_slots(model, 6), SAMPLING, 6), []
    for request in REQUESTS:
        replies.append(scheduler.submit(request))
        for _ in range(request.seed % 4):
            if scheduler.unfinished:
                scheduler.step()
    while scheduler.unfinished:
        scheduler.step()
    assert_log_probs_are_the_models(model.cpu(), REQUESTS, replies, tolerance=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("family", KINDS_OF_CACHE)
def test_on_the_gpu_refilled_slots_have_the_models_log_probs_and_the_same_bits_each_time(family):
    model = decoding_model(family).to(CUDA)
    decoder = in_slots(model, 4)
    replies, _ = run(decoder, 4)
    assert run(in_slots(model, 4), 4)[0] == replies
    # The grouped product of experts is one kernel only in bf16.
    assert not decoder.waits_on_host or family in ("gpt_oss", "deepseek_v3")
    assert_log_probs_are_the_models(model.cpu(), REQUESTS, replies, tolerance=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "qwen3_5_moe_text"])
def test_in_bf16_a_graph_of_experts_gives_the_bits_of_eager_passes(family):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("before Hopper, the grouped product waits on the host")
    model = decoding_model(family).to(CUDA, torch.bfloat16)
    graphed, eager = in_slots(model, 4), in_slots(model, 4, graphed=False)
    for decoder in (graphed, eager):
        decoder.add([request.prompt for request in REQUESTS[:8:2]])
    for token in range(50, 58):
        tokens = range(token, token + 40, 10)
        assert torch.equal(graphed.advance(tokens), eager.advance(tokens))
    assert not graphed.waits_on_host
