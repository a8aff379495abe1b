"""The engine's functions that run in a fork for a request, and the time and memory that each kind may take."""

from dataclasses import dataclass

_GB = 10**9

# Each of these sets has a fork server, which has imported it.
_FIELD_LIST = "megatune_engine.data.layouts.field_list"
_DATA = ("megatune_core.jobs.checks.data_checks", "megatune_engine.evaluation.cases", _FIELD_LIST)
_GRADERS = (
    "megatune_engine.graders",
    "rapidfuzz",
    "nltk.translate",
    "megatune_engine.graders.judges.remote",
    "rouge_score.rouge_scorer",
)
_MODELS = (
    "megatune_engine.training.precheck",
    "megatune_engine.training.preview",
    "megatune_engine.evaluation.run",
    "megatune_engine.graders.reply_parts",
)


@dataclass(frozen=True)
class Work:
    what: str  # as the subject of a sentence
    function: str  # `module:function`
    preload: tuple[str, ...]
    seconds: float
    bytes: int


SYNTAX_CHECK = Work(
    "Checking the file", "megatune_core.jobs.checks.data_checks:syntax_problem", _DATA, 4 * 3600, 8 * _GB
)
LAYOUT_CHECK = Work(
    "Checking the files", "megatune_core.jobs.checks.data_checks:check_layouts", _DATA, 4 * 3600, 8 * _GB
)
HEAD_FIELDS = Work("Reading the file's fields", f"{_FIELD_LIST}:list_fields_of_head", _DATA, 120, _GB)
FILE_FIELDS = Work("Reading the file's fields", f"{_FIELD_LIST}:list_fields", _DATA, 300, 8 * _GB)
MODEL_CHECK = Work("Checking the model", "megatune_engine.training.precheck:precheck", _MODELS, 1800, 8 * _GB)
QUESTIONS_CHECK = Work(
    "Checking the file", "megatune_engine.evaluation.cases:check_questions", _DATA, 4 * 3600, 8 * _GB
)
CANDIDATES_CHECK = Work(
    "Checking the models", "megatune_engine.evaluation.run:precheck", _MODELS, 1800, 8 * _GB
)
PREVIEW = Work("The preview", "megatune_engine.training.preview:preview", _MODELS, 1800, 8 * _GB)
SAMPLE_PARSE = Work(
    "Reading the sample", "megatune_engine.graders.reply_parts:parse_sample", _MODELS, 300, 2 * _GB
)
GRADER_CHECK = Work(
    "Checking the grader", "megatune_core.jobs.checks.data_checks:check_grader", _DATA, 120, _GB
)
ENVIRONMENT_CHECK = Work(
    "Checking the environment", "megatune_engine.graders.environment:check_environment", _DATA, 120, _GB
)
GRADER_TRIAL = Work("The grader", "megatune_engine.graders:run_trial", _GRADERS, 120, _GB)
# A fork of a process that has imported torch may not be able to start CUDA.
DETECTION = Work(
    "Measuring this machine", "megatune_engine.system.machine:Machine.detect", _DATA, 600, 8 * _GB
)
