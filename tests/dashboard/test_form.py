import json
import random

import pytest
from playwright.sync_api import expect

from testkit.client import JOBS, chat_rows

PAIRS = b'{"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}\n' * 4
LONG_SEED = 12345678901234567


def asked(project, job_id):
    return project.get(f"{JOBS}/{job_id}/request")


def hyperparameters(project, job_id):
    method = asked(project, job_id)["method"]
    return method[method["type"]]["hyperparameters"]


def test_a_rank_of_auto_trains_an_adapter_and_a_long_seed_keeps_its_digits(page, form, project):
    form.choose()
    form.fill({"LoRA rank": "auto", "Seed": str(LONG_SEED)})
    job_id = form.start()
    expect(page.get_by_role("button", name="Download adapter")).to_be_visible()
    expect(page.get_by_role("region", name="Settings")).to_contain_text(str(LONG_SEED))
    assert asked(project, job_id)["seed"] == LONG_SEED
    assert hyperparameters(project, job_id) == {"lora": {"rank": 16}}


def test_a_placeholder_s_own_word_means_what_it_says(form, project):
    form.choose()
    form.fill({"LoRA rank": "none", "Seed": "random", "Stop early after": "Never", "Share held out": "none"})
    assert hyperparameters(project, form.start()) == {}

    form.page.go_back()
    form.fill({"LoRA rank": "2", "Adapted modules": "all", "Tokens that train too": "auto"})
    assert hyperparameters(project, form.start()) == {"lora": {"rank": 2}}


def test_a_field_and_the_json_may_not_disagree(form, project):
    form.choose()
    disagreements = [
        ("Batch size", "2", {"batch_size": 3}, "sets batch_size to 3"),
        ("Batch size", "auto", {"batch_size": 3}, "sets batch_size to 3"),
        ("LoRA rank", "8", {"lora": {"rank": 4}}, "sets lora.rank to 4"),
        ("LoRA rank", "8", {"lora": None}, "sets lora to null"),
    ]
    for label, text, other, complaint in disagreements:
        form.fill({label: text, "Other hyperparameters": json.dumps(other)})
        form.press()
        expect(form.error(label)).to_contain_text(complaint)
        form.fill({label: ""})

    given = {"batch_size": 3, "n_epochs": 2, "lora": {"alpha": 4}}
    form.fill({"Batch size": "3", "LoRA rank": "8", "Other hyperparameters": json.dumps(given)})
    expect(form.field("Epochs")).to_have_attribute("placeholder", "2, from the JSON")
    assert hyperparameters(project, form.start()) == given | {"lora": {"rank": 8, "alpha": 4}}


def test_each_method_keeps_what_was_written_for_it_and_sends_only_its_own(page, form, project):
    grader = '{"type": "math_answer", "reference": "{{item.answer}}"}'
    form.fill({"Method": "Reinforcement", "Grader": grader, "Beta": "0.5"})
    form.fill({"Method": "DPO"})
    expect(form.field("Beta")).to_have_value("")
    form.fill({"Method": "Reinforcement"})
    expect(form.field("Grader")).to_have_value(grader)
    expect(form.field("Beta")).to_have_value("0.5")
    form.press("Similarity")
    form.press("Keep it")
    expect(form.field("Grader")).to_have_value(grader)

    form.fill({"Method": "DPO"})
    expect(form.field("Margin")).to_have_count(0)
    form.fill({"Loss": "simpo", "Margin": "0.5"})
    expect(form.field("Beta")).to_have_attribute("placeholder", "2")
    form.fill({"Loss": "ipo"})
    expect(form.field("Beta")).to_have_attribute("placeholder", "0.1")
    form.choose(PAIRS)
    assert asked(project, form.start())["method"]["dpo"] == {"hyperparameters": {"loss": "ipo"}}


def test_every_example_of_a_grader_is_accepted(form, project):
    form.fill({"Method": "Reinforcement"})
    for title in ("Similarity", "Maths", "Judge", "Python", "Exact match"):
        form.press(title)
        grader = json.loads(form.field("Grader").input_value())
        grader |= {"model": "toy"} if "model" in grader else {}  # the hub is out of reach
        project.post("/v1/fine_tuning/alpha/graders/validate", {"grader": grader})


def lose_the_next_reply(page):
    def lose(route):
        route.fetch()
        route.abort()

    page.route(f"**{JOBS}", lose, times=1)


def test_starting_again_after_a_lost_reply_makes_no_second_job(page, form, project):
    form.choose()
    lose_the_next_reply(page)
    form.press()
    expect(page.get_by_role("alert")).to_contain_text("will not be started twice")
    page.reload()
    first = form.start()
    assert [job["id"] for job in project.get(JOBS)["data"]] == [first]

    page.go_back()
    assert form.start() != first  # a start that was answered is over and done with


def test_a_change_after_a_lost_reply_is_not_started_until_the_user_knows(page, form, project):
    form.choose()
    lose_the_next_reply(page)
    form.press()
    expect(page.get_by_role("alert")).to_be_visible()
    form.fill({"Name": "changed"})
    form.press()
    expect(page.get_by_role("alert")).to_contain_text("was started after all")
    assert len(project.get(JOBS)["data"]) == 1
    assert project.job(form.start())["suffix"] == "changed"


def test_a_refusal_that_comes_after_the_user_has_left_is_still_shown(page, form):
    held = []
    page.route(f"**{JOBS}", lambda route: held.append(route), times=1)
    form.choose()
    form.fill({"Batch size": "0"})
    with page.expect_request(f"**{JOBS}"):
        form.press()
    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("The new job was not started. “Batch size” must be")
    page.go_back()
    expect(form.error("Batch size")).to_contain_text("must be between")


def test_the_draft_outlasts_a_reload_another_page_and_its_job(page, form):
    typed = {"Name": "kept", "Seed": "7", "Chat template": "  {{ messages }}\n"}
    form.choose()
    form.fill(typed)
    expect(form.place("Training file")).to_contain_text("uploaded")

    def visit_the_workers():
        page.get_by_role("link", name="Workers").click()
        page.get_by_role("link", name="New job").click()

    for leave in (page.reload, visit_the_workers, lambda: (form.start(), page.go_back())):
        leave()
        expect(page.get_by_text("More settings")).to_contain_text("2 set")
        expect(form.place("Training file")).to_contain_text("data.jsonl")
        assert {label: form.field(label).input_value() for label in typed} == typed

    form.press("Clear")
    expect(form.field("Name")).to_have_value("")
    expect(page.locator(".drop-zone").first).to_contain_text("Choose a file")


def test_errors_are_beside_their_fields_in_view_and_in_the_form_s_words(page, form):
    page.set_viewport_size({"width": 400, "height": 500})
    form.fill({"Batch size": "1,5", "Epochs": "2.5"})
    form.press()
    expect(form.error("Training file")).to_have_text("Choose a file.")
    expect(form.error("Batch size")).to_have_text('Batch size must be a number with no comma, not "1,5".')
    expect(form.error("Epochs")).to_have_text('Epochs must be a whole number, not "2.5".')
    form.choose()
    form.fill({"Batch size": "", "Epochs": ""})
    expect(page.get_by_role("alert")).to_have_count(0)

    mistakes = {
        "Longest row": ("1", "“Longest row” must be between 2 and"),
        "Name": ("n" * 65, "“Name”: String should have at most 64"),
        "LoRA rank": ("0", "“LoRA rank” must be between 1 and"),
        "Stop early after": ("2", "“Stop early after” needs a “Validation file” or a “Share held out”."),
        "New tokens": ('["a", " "]', "is empty or only white space"),
        "Metadata": ('{"team": 1}', "“Metadata”, at team: Input should be a valid string"),
        "Other hyperparameters": ('{"max_stepz": 1}', "max_stepz is not a known field"),
        "Base model": ("no such model", "no such model"),
    }
    for label, (text, complaint) in mistakes.items():
        form.fill({label: text})
        page.locator(".more-settings").evaluate("details => details.open = false")
        form.press()
        expect(form.error(label)).to_contain_text(complaint)
        expect(form.error(label)).to_be_in_viewport(ratio=1)
        expect(form.field(label)).to_be_focused()
        assert "method." not in form.error(label).inner_text()
        form.fill({label: ""})


def test_the_user_s_own_words_in_a_message_are_left_alone(page):
    page.goto("/")
    message = "max_steps.jsonl, line 2: \"set max_steps\" and 'max_steps' aren't a seed. Lower max_steps."
    script = """async (message) => (await import('/dashboard/forms/wording.js'))
        .reworded({ message, param: 'seed' }, { max_steps: 'Most steps', seed: 'Seed' })"""
    assert page.evaluate(script, message) == message.replace("Lower max_steps", "Lower “Most steps”")


def test_typed_numbers_are_read_exactly_or_refused(page):
    page.goto("/")
    generator = random.Random(0)
    wholes = [generator.randrange(10 ** generator.randint(1, 19)) for _ in range(300)]
    fractions = [generator.random() * 10 ** generator.randint(-12, 3) for _ in range(300)]
    refused = ["0x10", "1,000", "1 000", "1e999", "Infinity", "--1", "1e", ".", "٣"]
    script = """async ([kind, texts]) => {
        const [kinds, json] = [await import('/dashboard/forms/kinds.js'), await import('/dashboard/json.js')];
        return texts.map((text) => {
            try { return json.stringify(json.parse(json.stringify(kinds[kind].read(text)))) } catch { return "null" }
        });
    }"""
    for kind, values in [("whole", wholes), ("number", fractions)]:
        read = page.evaluate(script, [kind, [f" {value!r} " for value in values] + refused])
        assert list(map(json.loads, read)) == values + [None] * len(refused)


def test_an_environment_is_checked_and_samples_show_its_results(page, form):
    form.choose()
    form.fill({"Method": "Reinforcement", "Environment": "def call(name): ..."})
    form.press()
    expect(form.error("Environment")).to_contain_text("arguments")

    form.fill({"Environment": "def call(name, arguments, item, state): ..."})
    form.start()
    expect(page.locator(".reply.after > p")).to_have_text(["count({})", "<b>0</b>", "0!"])


def everything(project):
    table = project.upload(b"ask,say\n" + b"Hi,Hello\n" * 4, name="table.csv")["id"]
    chats = project.upload(chat_rows())["id"]
    columns = {"prompt": "ask", "completion": "say"}
    lora = {"rank": 4, "target_modules": ["q_proj", "v_proj"], "train_tokens": [], "merge": True}
    tuning = {
        "learning_rate_multiplier": 0.5,
        "resumable": False,
        "keep_best": True,
        "lora": lora,
        "top_k": 8,
    }
    return {
        "training_files": [
            {"file": table, "repeat": 2.5, "columns": columns},
            {"file": chats, "columns": {}},
        ],
        "validation_file": table,
        "columns": columns,
        "method": {"type": "distillation", "distillation": {"teacher": "toy", "hyperparameters": tuning}},
        "chat_template": " {{ messages }}\n",
        "new_tokens": ["<a, b>", " c\n"],
        "seed": LONG_SEED,
        "priority": -3,
        "suffix": "all",
        "metadata": {"team": "search"},
    }


def with_tools(project):
    settings = {
        "grader": {"type": "math_answer", "name": "right", "reference": "{{item.answer}}"},
        "environment": {"source": "def call(name, arguments, item, state):\n    return name\n"},
        "hyperparameters": {"beta": 0, "normalize_advantages": False, "lr_schedule": "linear"},
    }
    return {
        "training_file": project.upload(chat_rows(answer="1"))["id"],
        "validation_split": 0.25,
        "method": {"type": "reinforcement", "reinforcement": settings},
    }


@pytest.mark.parametrize("body", [everything, with_tools])
def test_editing_a_job_and_running_it_again_asks_for_the_same(page, form, project, body):
    first = project.wait_for(project.post(JOBS, {"model": "toy"} | body(project))["id"], "succeeded")["id"]
    page.goto(f"/#/jobs/{first}")
    form.press("Edit and run again")
    form.press("Replace it")
    expect(form.field("Batch size")).to_have_value("")  # still auto, although the job has settled it
    second = form.start()
    assert second != first
    assert asked(project, second) == asked(project, first)
