"""Finds the models that a request names, itself or through its grader, and checks that each suits its role."""

from dataclasses import replace

from megatune_core.db.tables import Json
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.checks.data_checks import GraderOutline
from megatune_core.models import adapters, hub, lookup
from megatune_core.models.lookup import ModelRef
from megatune_core.processes import work
from megatune_core.processes.forks import Requester
from megatune_core.service import Service


def require_language_model(model: ModelRef, param: str) -> None:
    if model.is_reward_model:
        raise InvalidRequestError(
            f"{model.name} is a reward model: it scores text and cannot write any.", param=param
        )


def find_model(service: Service, requester: Requester, name: str, param: str = "model") -> ModelRef:
    def resolve(name: str) -> ModelRef:
        requester.check()  # a grader may name many models, and the hub may be slow
        with service.db.read() as session:
            return lookup.resolve(session, service.settings, requester.project, name, param)

    return adapters.find(name, resolve, service.settings, param)


def checked_grader(
    service: Service, requester: Requester, config: Json
) -> tuple[GraderOutline, dict[str, ModelRef]]:
    """Check a grader. Returns its outline and, by name, the models that a worker must load for it.

    Judges on the operator's servers are not among them: a job keeps only their names, and never their addresses.
    """
    grader = service.forks.call(work.GRADER_CHECK, requester, config, service.settings.allow_python_graders)
    refs = {name: _find_reward_model(service, requester, name) for name in sorted(grader.classifier_names)}
    local_judges = sorted(grader.judge_names - service.settings.judges.keys())
    return grader, refs | {name: _find_judge(service, requester, name) for name in local_judges}


def _find_reward_model(service: Service, requester: Requester, name: str) -> ModelRef:
    if name in service.settings.judges:
        raise InvalidRequestError(
            f"{name} is a judge on a server, for score_model and label_model, and not a reward model.",
            param="grader",
        )
    ref = find_model(service, requester, name, "grader")
    if name.startswith("ft:") and not ref.is_reward_model:
        raise InvalidRequestError(f"{name} was not trained as a reward model.", param="grader")
    return ref


def _find_judge(service: Service, requester: Requester, name: str) -> ModelRef:
    """A judge from the hub is pinned to a commit, so that a job that resumes has the same judge."""
    try:
        ref = find_model(service, requester, name, "grader")
    except InvalidRequestError as error:
        if error.code != "model_not_found":
            raise
        names = ", ".join(service.settings.judges) or "none"
        message = f"{error} The judges on the operator's servers (MEGATUNE_JUDGES) are: {names}."
        raise InvalidRequestError(message, param=error.param, code=error.code) from None
    require_language_model(ref, "grader")
    if ref.origin == "hub" and ref.revision is None:
        return replace(ref, revision=hub.look_up(ref.weights, None, "grader").commit)
    return ref
