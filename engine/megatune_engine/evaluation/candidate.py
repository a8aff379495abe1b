"""One of the models that an evaluation compares: how it reads the cases, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatune_engine.data import fitting
from megatune_engine.data.entries import Conversation, Document
from megatune_engine.data.examples import Row
from megatune_engine.data.findings import Findings
from megatune_engine.errors import CapacityError, DataError, ModelError
from megatune_engine.evaluation.cases import Case
from megatune_engine.evaluation.spec import EvaluationSpec
from megatune_engine.generation.inference_memory import context_length
from megatune_engine.generation.loaded_model import LoadedModel, frozen_bytes
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.generation.requests import Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.generation.sampling import Sampling
from megatune_engine.graders.classifier import is_classifier
from megatune_engine.models.hub import locate
from megatune_engine.system.seeds import derive_seed
from megatune_engine.system.wording import gigabytes


@dataclass(frozen=True)
class Answer:
    reply: ParsedReply | None  # None if the case has no prompt, or one that fills the model's context
    summed_loss: float
    tokens: int  # that carry loss


class Candidate:
    """A model's files, tokenizer and chat template. Its weights are loaded apart, and passed to `answer`."""

    def __init__(self, name: str, spec: EvaluationSpec) -> None:
        self.name, self._spec = name, spec
        self.files = files = locate(spec.models[name])
        if is_classifier(files):
            raise ModelError(
                f"{name} is a reward model: it scores text and cannot write any.", param="models"
            )
        self._renderer = renderer_for(files, spec.now)
        self._context = context_length(files.config)
        self.parser = ReplyParser(self._renderer)

    def check(self, cases: Sequence[Case]) -> None:
        """Raises for the rows that its chat template cannot carry."""
        findings = Findings(f"{self._spec.questions.file.name} with {self.name}")
        for case in cases:
            try:
                self._prompt(case)
                self._rows(case)
            except DataError as error:
                findings.error(case.place, str(error))
        findings.raise_errors()

    def require_room(self, host_bytes: int, dtype: torch.dtype, grader_bytes: int) -> None:
        if (size := frozen_bytes(self.files, dtype)) + grader_bytes > host_bytes:
            beside = f" beside the {gigabytes(grader_bytes)} of the grader's models" if grader_bytes else ""
            raise CapacityError(
                f"{self.name} needs {gigabytes(size)} of host memory{beside}, and {gigabytes(host_bytes)} is free.",
                param="models",
            )

    def answer(self, model: LoadedModel, cases: Sequence[Case]) -> list[Answer]:
        requests = {case.number: request for case in cases if (request := self._request(case))}
        stops = self._renderer.generation_stop_ids
        sampling = Sampling(stop_token_ids=stops, temperature=self._spec.temperature)
        replies = dict(zip(requests, model.generate(list(requests.values()), sampling), strict=True))
        rows = [self._rows(case) for case in cases]
        losses = iter(model.summed_losses([row for its_rows in rows for row in its_rows]))

        answers = []
        for case, its_rows in zip(cases, rows, strict=True):
            parsed = None
            if case.prompt and (reply := replies.get(case.number)):
                prompt = requests[case.number].prompt
                parsed = self.parser.parse(
                    prompt, reply.written, reply.finish_reason, tools=case.prompt.tools
                )
            tokens = sum(row.trained_tokens for row in its_rows)
            answers.append(Answer(parsed, sum(next(losses) for _ in its_rows), tokens))
        return answers

    def _request(self, case: Case) -> Request | None:
        """Its random draws follow from the row's number, so every model gets the same ones."""
        prompt = self._prompt(case)
        if not 0 < len(prompt) < self._context:
            return None
        limit = min(self._spec.max_new_tokens, self._context - len(prompt))
        return Request(prompt, limit, derive_seed(self._spec.seed, "evaluation", case.number))

    def _prompt(self, case: Case) -> tuple[int, ...]:
        if case.prompt is None:
            return ()
        (row,) = self._renderer.encoder.rows([self._renderer.draft_prompt(case.prompt, _ignore)])
        self._renderer.check_in_vocabulary(int(row.tokens.max()))
        return tuple(row.tokens.tolist())

    def _rows(self, case: Case) -> tuple[Row, ...]:
        """The rows whose loss is measured: those that training would make, cut to the model's context."""
        renderer, context = self._renderer, self._context
        match case.demonstration:
            case Document() as document:
                drafts = [renderer.draft_document(document)]
                fitted = fitting.fit_document(renderer.encoder.rows(drafts), context)
            case Conversation() as conversation:
                drafts = renderer.draft_conversation(conversation, _ignore, context)
                fitted = fitting.fit_conversation(renderer.encoder.rows(drafts), context)
            case None:
                return ()
        rows = fitted.example.rows if isinstance(fitted, fitting.Kept) else ()
        for row in rows:
            renderer.check_in_vocabulary(int(row.tokens.max()))
        return rows


def _ignore(remark: str) -> None:
    """The renderer's remarks are about what training would learn."""
