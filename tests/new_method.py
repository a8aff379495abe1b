"""A copy of the engine with one more file in `methods/`, whose hyperparameters no other method has."""

import os
import shutil
from pathlib import Path

import megatune_engine
from testkit.processes import ROOT

_SOURCE = """
DESCRIPTION = MethodDescription(
    title="Best of N",
    summary="Imitate the best of several replies.",
    data="prompts",
    hyperparameters={
        "candidates": Setting(4, between(2)),
        "keep_ties": Setting(False, Rule("true or false", lambda value: True)),
        "pick": Setting("best", one_of("best", "median")),
    },
    learning_rate=1e-5,
)
"""
GRADER = {"type": "math_answer", "reference": "{{item.answer}}"}
ROWS = [{"messages": [{"role": "user", "content": "1+1?"}], "answer": "2"}]


def environment_with_new_method(folder, name="best_of_n", source=_SOURCE):
    """The variables under which a process imports that copy."""
    engine = folder / "engine/megatune_engine"
    shutil.copytree(Path(megatune_engine.__file__).parent, engine)
    (engine / f"methods/{name}.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([str(engine.parent), str(ROOT)])}
