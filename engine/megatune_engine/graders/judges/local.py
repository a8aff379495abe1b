"""A judge in host memory, which borrows the GPU. It writes no answer: that is read from its log-probabilities."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from megatune_engine.data.entries import Conversation
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.encoder import Draft, TextPiece
from megatune_engine.data.rendering.spelling import Speller
from megatune_engine.errors import ConfigError, DataError, ModelError
from megatune_engine.generation.inference_memory import context_length
from megatune_engine.generation.loaded_model import LoadedModel
from megatune_engine.generation.parsing import without_surrogates
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.generation.requests import Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.generation.sampling import Sampling
from megatune_engine.graders.classifier import is_classifier
from megatune_engine.graders.grades import Grade, GradingError, grade_readable, token_usage
from megatune_engine.graders.judges.answer_tree import AnswerTree, Tokens
from megatune_engine.graders.judges.base import Judge, JudgeMessage, JudgePrompt, SamplingParams, followed_by
from megatune_engine.graders.judges.questions import Question
from megatune_engine.models.hub import locate
from megatune_engine.reports import Progress, Report, Reporter
from megatune_engine.spec import ModelSource
from megatune_engine.system.seeds import derive_seed
from megatune_engine.system.streams import open_streams

_ANSWER_REQUEST = "Answer with {}, and nothing else."
_REASONING_REQUEST = "The answer must be {}. First think it through, step by step."
_REASONING_TOKENS = 1024


class LocalJudge(Judge):
    """It holds no weights until they are first needed."""

    def __init__(
        self, name: str, source: ModelSource, device: str, report: Reporter, now: datetime | None
    ) -> None:
        self._name, self._device, self._report = name, device, report
        self._files = locate(source)
        if is_classifier(self._files):
            raise ModelError(
                f"{name} is a reward model or a classifier, so it cannot answer a judge's prompt. Use it in a "
                "reward_model grader.",
                param="grader.model",
            )
        self._renderer = renderer_for(self._files, now)
        self._encoder = self._renderer.encoder
        self._context = context_length(self._files.config)
        added_tokens = self._renderer.tokenizer.added_tokens_decoder.values()
        self._speller = Speller(self._encoder, [token.content for token in added_tokens])

    def check(self, prompt: JudgePrompt, question: Question) -> None:
        try:
            self._answer_prompt(prompt, question, self._tree(question))
        except GradingError as error:
            raise ConfigError(f"No reply can be graded. {error}", param="grader.input") from None

    def prepare(self, question: Question, params: SamplingParams) -> None:
        _ = self._model

    def grade(
        self, prompts: Sequence[JudgePrompt], question: Question, params: SamplingParams
    ) -> list[Grade]:
        tree = self._tree(question)
        if params.reasoning_effort in (None, "none"):
            return self._read_answers(prompts, question, tree)
        return grade_readable(
            prompts,
            lambda prompt: self._reasoning_request(prompt, question, tree, params),
            lambda asked: self._reason_and_answer(asked, question, tree, params),
        )

    def encode(self, prompt: JudgePrompt) -> list[int]:
        """Only the chat template writes special tokens. One in a message is spelled out, so it cannot end a turn."""
        messages = [
            {"role": role, "content": self._speller.with_breaks(without_surrogates(content))}
            for role, content in prompt
        ]
        try:
            (whole,) = self._renderer.draft_prompt(Conversation(messages, None), lambda remark: None)
            return self._tokens(self._speller.draft(whole.text))
        except DataError as error:
            raise GradingError(f"The judge {self._name} cannot read its input: {error}.", "other") from None

    @cached_property
    def _model(self) -> LoadedModel:
        return LoadedModel(self._files, open_streams(self._device, self._report), self._report_as_grading)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self._renderer)

    def _read_answers(
        self, prompts: Sequence[JudgePrompt], question: Question, tree: AnswerTree
    ) -> list[Grade]:
        def read(rows: list[list[int]]) -> list[Grade]:
            queries = [tree.queries(row) for row in rows]
            results = iter(self._model.log_probs([query for each in queries for query in each]))
            grades = []
            for row, its_queries in zip(rows, queries, strict=True):
                probabilities = tree.probabilities([next(results) for _ in its_queries])
                if all(map(math.isfinite, probabilities.values())):
                    grade = question.grade_probabilities(probabilities)
                else:
                    grade = GradingError(f"The logits of {self._name} are not finite.", "other").as_grade()
                grades.append(grade.with_usage(token_usage(self._name, len(row), 0)))
            return grades

        return grade_readable(prompts, lambda prompt: self._answer_prompt(prompt, question, tree), read)

    def _answer_prompt(self, prompt: JudgePrompt, question: Question, tree: AnswerTree) -> list[int]:
        tokens = self.encode(followed_by(prompt, _ANSWER_REQUEST.format(question.offered)))
        if (length := len(tokens) + tree.depth) > self._context:
            raise GradingError(
                f"The input comes to {length:,} tokens, and the context of the judge {self._name} holds "
                f"{self._context:,}.",
                "other",
            )
        return tokens

    def _reasoning_request(
        self, prompt: JudgePrompt, question: Question, tree: AnswerTree, params: SamplingParams
    ) -> tuple[JudgePrompt, Request]:
        """The prompt that asks for reasoning, and a request that leaves room in the context to ask for the answer."""
        prompt = followed_by(prompt, _REASONING_REQUEST.format(question.offered))
        without_reasoning = self._answer_prompt((*prompt, JudgeMessage("assistant", "…")), question, tree)
        room = max(self._context - len(without_reasoning) - tree.depth, 1)
        limit = min(params.max_completion_tokens or _REASONING_TOKENS, room)
        return prompt, Request(tuple(self.encode(prompt)), limit, derive_seed(params.seed or 0, "judge"))

    def _reason_and_answer(
        self,
        asked: Sequence[tuple[JudgePrompt, Request]],
        question: Question,
        tree: AnswerTree,
        params: SamplingParams,
    ) -> list[Grade]:
        """The judge is shown its reasoning as a plain assistant message, since templates may drop earlier reasoning."""
        requests = [request for _, request in asked]
        sampling = Sampling(
            stop_token_ids=self._renderer.generation_stop_ids,
            temperature=params.temperature or 0,
            top_p=params.top_p or 1,
        )
        prompts, usages = [], []
        for (prompt, request), reply in zip(asked, self._model.generate(requests, sampling), strict=True):
            parsed = self._parser.parse(request.prompt, reply.written, reply.finish_reason, calls=False)
            reasoning = "\n\n".join(filter(None, [parsed.reasoning, parsed.text]))
            prompts.append((*prompt, JudgeMessage("assistant", reasoning)))
            usages.append(token_usage(self._name, len(request.prompt), len(reply.tokens)))
        grades = self._read_answers(prompts, question, tree)
        return [grade.with_usage(usage) for grade, usage in zip(grades, usages, strict=True)]

    def _tree(self, question: Question) -> AnswerTree:
        """Each answer as the chat template writes a reply that has no reasoning: after an empty think block, say."""
        turn = self._renderer.probe_turn(probes.REPLY)
        if turn is None:
            raise ModelError(f"The chat template of {self._name} cannot write a reply.", param="grader.model")
        opening = turn.reply.partition(probes.ANSWER)[0]
        answers: dict[Tokens, str] = {}
        for spelling, answer in question.spellings.items():
            text = opening + spelling
            tokens = self._tokens([TextPiece(text, False, self._encoder.prefix_for(turn.prompt, text))])
            if (other := answers.setdefault(tuple(tokens), answer)) != answer:
                raise ConfigError(
                    f"The tokenizer of {self._name} cannot tell {other!r} from {answer!r}.", param="grader"
                )
        return AnswerTree(answers)

    def _tokens(self, draft: Draft) -> list[int]:
        (row,) = self._encoder.rows([draft])
        self._renderer.check_in_vocabulary(int(row.tokens.max(initial=0)))
        return row.tokens.tolist()

    def _report_as_grading(self, report: Report) -> None:
        if isinstance(report, Progress) and report.phase in ("generating", "validating"):
            report = replace(report, phase="generating", unit="rewards")
        self._report(report)
