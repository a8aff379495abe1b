"""What runs inside the process that answers short requests.

It sends lists of a reply's pieces, and then a dict with a result or an error.
"""

import json
from dataclasses import asdict
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from megatune_engine.errors import DownloadError, EngineError
from megatune_engine.generation.chat import ChatModel
from megatune_engine.graders import GradingContext, run_trial
from megatune_engine.spec import JudgeServer, ModelSource


def serve(
    worker: Connection, sources: dict[str, ModelSource], device: str, judges: dict[str, JudgeServer]
) -> None:
    grading = GradingContext(sources, device, judges=judges, is_trial=True)

    @cache
    def chat_model() -> ChatModel:
        (source,) = sources.values()
        return ChatModel(source, device)

    def chat(**request: Any) -> dict[str, Any]:
        completion_tokens = 0
        for delta in chat_model().reply(**request):
            # As text, which the service passes on unread. A million entries as objects would take it 0.7 GB.
            logprobs = [json.dumps(entry, separators=(",", ":")) for entry in delta.logprobs]
            worker.send([vars(delta) | {"logprobs": logprobs}])
            completion_tokens += delta.completion_tokens if delta.finish_reason else 0
        return {"prompt_tokens": delta.prompt_tokens, "completion_tokens": completion_tokens}

    def grade(**trial: Any) -> dict[str, Any]:
        return asdict(run_trial(**trial, context=grading))

    while True:
        kind, arguments = worker.recv()
        try:
            worker.send({"result": chat(**arguments) if kind == "chat" else grade(**arguments)})
        except EngineError as error:
            status = 503 if isinstance(error, DownloadError) else 400
            worker.send(
                {"error": {"status": status, "message": str(error), "code": error.code, "param": error.param}}
            )
