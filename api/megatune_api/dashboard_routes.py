"""Serves the dashboard: its files, and two ES modules that tell it what the engine offers."""

import json
from pathlib import Path
from typing import Any, get_args

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from megatune_engine import spec
from megatune_engine.catalog import METHODS, Setting
from megatune_engine.exporting.spec import DEFAULT_QUANTIZATION, Quantization

_FOLDER = Path(__file__).with_name("dashboard")


def install(app: FastAPI) -> None:
    app.add_api_route("/", _page, include_in_schema=False)
    app.add_api_route("/dashboard/methods.js", _methods, include_in_schema=False)
    app.add_api_route("/dashboard/choices.js", _choices, include_in_schema=False)
    app.mount("/dashboard", StaticFiles(directory=_FOLDER))


def _page() -> FileResponse:
    return FileResponse(_FOLDER / "index.html")


def _methods() -> Response:
    """The training methods, the default first."""
    methods = {}
    for name, method in METHODS.items():
        settings = {key: _describe(setting) for key, setting in method.hyperparameters.items()}
        methods[name] = vars(method) | {"hyperparameters": settings, "takes_grader": method.takes_grader}
    return _module(METHODS=methods)


def _describe(setting: Setting) -> dict[str, Any]:
    return {
        "type": type(setting.default).__name__,
        "default": setting.default,
        "default_with": [[*condition, default] for condition, default in setting.default_with.items()],
        "choices": setting.rule.choices,
        "needs": setting.rule.needs,
    }


def _choices() -> Response:
    return _module(
        SCHEDULES=get_args(spec.Schedule),
        STATE_LAYOUTS=get_args(spec.StateLayout),
        BASE_PRECISIONS=get_args(spec.BasePrecision),
        QUANTIZATIONS=get_args(Quantization),
        DEFAULT_QUANTIZATION=DEFAULT_QUANTIZATION,
    )


def _module(**constants: object) -> Response:
    lines = (f"export const {name} = {json.dumps(value)};\n" for name, value in constants.items())
    return Response("".join(lines), media_type="text/javascript")
