"""What docs/openai-sdk.md says of the installed SDK, and its script."""

import re

import openai
import pytest

from testkit.processes import ROOT
from testkit.service import run_service

PAGE = (ROOT / "docs/openai-sdk.md").read_text()


def test_the_page_names_the_tested_version_and_quotes_its_notice():
    (pin,) = re.findall(r"^openai==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert set(re.findall(r"openai==[\d.]+", PAGE)) == {pin}
    (notice,) = re.findall(r'docstrings say: "(.*?)"', PAGE)
    assert notice in openai.OpenAI(api_key="unused").fine_tuning.jobs.create.__doc__


@pytest.mark.filterwarnings("error:deprecated")
def test_the_script_trains_with_an_sdk_that_has_no_fine_tuning(tmp_path, monkeypatch, capsys):
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.delattr(openai.OpenAI, "fine_tuning")
    monkeypatch.chdir(ROOT)
    with run_service(tmp_path, toy=True) as service:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{service.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", service.api_key)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "toy"), {})
    assert capsys.readouterr().out.startswith("ft:toy:")
