"""`megatune chat`: try a fine-tuned model."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from megatune_cli.client import Client, Json, without_nulls
from megatune_cli.connection import connect
from megatune_cli.display.console import err, list_table, literal, note, out, print_json, print_verbatim
from megatune_cli.errors import CommandError, InputError
from megatune_cli.local_models import model_name
from megatune_cli.options import AsJson

_ROUTE = "/chat/completions"


def chat(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An ft: name, a job's id, a ./folder or a base model.")
    ],
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="Ask this and exit. Without it, hold a conversation.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int, Option(help="The longest reply, in tokens.")] = 512,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    presence_penalty: Annotated[
        float | None, Option(help="From -2 to 2. Penalizes any token that the reply already has.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(help="From -2 to 2. Penalizes a token for each time that the reply has it.")
    ] = None,
    n: Annotated[int | None, Option("--n", "-n", help="Give this many replies to MESSAGE.")] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Show how likely each token of the answer was.")
    ] = False,
    top_logprobs: Annotated[
        int | None, Option(help="Also show this many of the likeliest tokens at each position, up to 20.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Talk to a model, to see what it has learned."""
    if as_json and message is None:
        raise InputError("--json needs a MESSAGE.")
    has_choices = n is not None and n > 1
    if has_choices and message is None:
        raise InputError("--n needs a MESSAGE, as a conversation can go on from only one reply.")
    given = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "n": n,
        "logprobs": logprobs or top_logprobs is not None,
        "top_logprobs": top_logprobs,
    }
    with connect(worker=True) as client:
        model = model_name(client, model)
        messages = [{"role": "system", "content": system}] if system else []
        settings = {"model": model} | without_nulls(given)
        for question in _questions(model) if message is None else [message]:
            messages.append({"role": "user", "content": question})
            request = settings | {"messages": messages}
            if as_json:
                print_json(client.post(_ROUTE, request))
            elif has_choices:
                _print_choices(_stream(client, request))
            else:
                messages.append({"role": "assistant", "content": _print_reply(_stream(client, request))})


def _questions(model: str) -> Iterator[str]:
    """Each line of standard input, typed or piped in."""
    prompt = ""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        note(f"Talking to {model}. Ctrl-D ends it.", "dim")
        prompt = "\n> "
    with suppress(EOFError):
        while True:
            if question := input(prompt).strip():
                yield question


def _print_choices(chunks: Iterator[Json]) -> None:
    """The stream interleaves the replies, so they are collected first and then shown one by one."""
    by_choice = defaultdict(list)
    with err.status("Waiting for the model"):
        for chunk in chunks:
            by_choice[chunk["index"]].append(chunk)
    for index, own in by_choice.items():
        print_verbatim(literal(f"--- Reply {index + 1} of {len(by_choice)}", "dim"))
        _print_reply(iter(own))


def _print_reply(chunks: Iterator[Json]) -> str:
    with err.status("Waiting for the model"):
        choice = next(chunks, None)
    reply, finish_reason, is_reasoning = "", None, False
    tokens: list[Json] = []
    while choice is not None:
        text, finish_reason = choice["delta"].get("content") or "", choice["finish_reason"]
        if reasoning := choice["delta"].get("reasoning_content"):
            err.print(literal(reasoning, "dim"), end="", soft_wrap=True)  # a pipe gets the answer alone
        elif is_reasoning:
            err.print("\n")
        is_reasoning = bool(reasoning)
        print_verbatim(literal(text), end="")
        reply += text
        tokens += choice.get("logprobs", {}).get("content", [])
        choice = next(chunks, None)
    out.print()
    if tokens:
        _print_logprobs(tokens)
    if finish_reason == "length":
        note("The reply was cut at --max-tokens.", "dim")
    return reply


def _print_logprobs(tokens: list[Json]) -> None:
    has_top = bool(tokens[0]["top_logprobs"])
    table = list_table("Token", "Probability", "Logprob", *(["Likeliest"] if has_top else []))
    for token in tokens:
        cells = [_quoted(token), _percent(token), f"{token['logprob']:.3f}"]
        if has_top:
            cells.append("  ".join(f"{_quoted(top)} {_percent(top)}" for top in token["top_logprobs"]))
        table.add_row(*map(literal, cells))
    out.print(table)


def _quoted(token: Json) -> str:
    """The token in quotes, so that its spaces show. One that is only part of a character is shown as bytes."""
    spelled = bytes(token["bytes"] or ())
    return repr(token["token"] if token["token"].encode() == spelled else spelled)


def _percent(token: Json) -> str:
    return f"{math.exp(token['logprob']):.1%}"


def _stream(client: Client, request: Json) -> Iterator[Json]:
    with client.stream("POST", _ROUTE, request | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise CommandError(chunk["error"]["message"])
                yield from chunk["choices"]
