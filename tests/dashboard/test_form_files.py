from playwright.sync_api import expect

from testkit.client import JOBS, chat_rows, jsonl

TICKETS = b"Ticket,Queue,Agent\n" + b"Where is my card?,cards,Sam\n" * 4
MAPPED = {"prompt": "Ticket", "completion": "Queue"}


def content_of(project, file_id):
    return project.http.get(f"/v1/files/{file_id}/content").content


def test_a_file_that_is_edited_and_chosen_again_is_uploaded_again(form, project):
    form.choose(jsonl(chat_rows(1)) + b"{oops\n")
    expect(form.error("Training file")).to_contain_text("line 2")
    # A browser reports no change when the input still holds the file that is chosen.
    expect(form.field("Training file")).to_have_value("")
    form.choose(jsonl(chat_rows(2)))
    expect(form.place("Training file").get_by_role("status")).to_contain_text("uploaded")
    expect(form.error("Training file")).to_have_count(0)

    large = jsonl(chat_rows(17, padding="x" * 2**20))  # more than one part
    form.choose(large)
    assert content_of(project, project.job(form.start())["training_file"]) == large
    assert (
        len(project.get("/v1/files", purpose="fine-tune")["data"]) == 2
    )  # an upload is never deleted unasked


def test_an_uploaded_file_is_offered_and_missed_once_deleted(page, form, project):
    kept, deleted = (project.upload(chat_rows(), name=f"{name}.jsonl")["id"] for name in ("kept", "deleted"))
    page.reload()
    earlier = form.place("Training file").get_by_label("Or an uploaded file")
    earlier.select_option(deleted)
    project.delete(f"/v1/files/{deleted}")
    page.reload()
    expect(form.error("Training file")).to_contain_text("has been deleted")
    earlier.focus()
    earlier.select_option(kept)
    expect(earlier).to_be_focused()
    assert project.job(form.start())["training_file"] == kept


def test_a_table_offers_its_own_headers_and_its_validation_file_follows(form, project):
    form.choose(TICKETS, "tickets.csv")
    prompt = form.place("Training file").get_by_role("combobox", name="Prompt", exact=True)
    expect(prompt.get_by_role("option")).to_have_text(["None", "Ticket", "Queue", "Agent"])
    form.press()
    expect(form.error("Training file")).to_contain_text("Ticket")

    form.map_columns({"Prompt": "Ticket", "Reply": "Queue"})
    expect(form.place("Training file")).to_contain_text("Where is my card?")
    form.choose(TICKETS, "held.csv", "Validation file (optional)")
    job = project.job(form.start())
    assert (job["columns"], job["training_files"]) == (MAPPED, None)


def test_files_of_different_layouts_are_mixed(form, project):
    form.choose(TICKETS, "tickets.csv")
    form.map_columns({"Prompt": "Ticket", "Reply": "Queue"})
    form.press("Mix in another file")
    form.choose(label="Training file 2")
    form.place("Training file 2").get_by_label("Times read").fill("0")
    form.press()
    expect(form.error("Training file 2")).to_contain_text("above 0")

    form.place("Training file 2").get_by_label("Times read").fill("0.5")
    uses = project.get(f"{JOBS}/{form.start()}/request")["training_files"]
    assert [(use.get("repeat", 1), use["columns"]) for use in uses] == [(1, MAPPED), (0.5, {})]


def test_a_named_encoding_stays_when_the_file_is_chosen_again(form, project):
    content = "prompt,completion\n東京,日本\n".encode("euc_jp")
    form.choose(content, "short.csv")
    form.place("Training file").get_by_text("Columns and encoding").click()
    form.place("Training file").get_by_label("Encoding").fill("euc_jp")
    form.page.keyboard.press("Tab")
    expect(form.place("Training file")).to_contain_text("東京")
    form.choose(content, "short.csv")
    file = project.get(f"/v1/files/{project.job(form.start())['training_file']}")
    assert (file["encoding"], content_of(project, file["id"])) == ("euc_jp", content)


def test_columns_stay_for_a_file_that_has_them_and_go_for_one_that_does_not(page, form, project):
    page.route("**/fields?*", lambda route: route.abort(), times=1)
    form.choose(TICKETS, "tickets.csv")
    form.map_columns({"Prompt": "Ticket", "Reply": "Queue"})
    form.choose(TICKETS + b"Hello,other,Sam\n", "more.csv")
    assert project.job(form.start())["columns"] == MAPPED

    page.go_back()
    form.choose()
    expect(form.place("Training file")).to_contain_text("Found: messages")
    assert project.job(form.start())["columns"] == {}


def test_an_error_goes_when_the_method_or_the_list_of_files_changes(page, form):
    form.choose()
    form.fill({"Method": "DPO"})
    form.press()
    expect(form.error("Training file")).to_contain_text("chosen")
    form.fill({"Method": "Supervised"})
    expect(page.get_by_role("alert")).to_have_count(0)

    form.press("Mix in another file")
    form.press()
    expect(form.error("Training file 2")).to_have_text("Choose a file.")
    form.place("Training file 1").get_by_role("button", name="Remove").click()
    expect(page.get_by_role("alert")).to_have_count(0)
