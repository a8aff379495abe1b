from testkit.client import chat_rows


def test_files_are_listed_with_their_sizes_and_the_total(megatune, project):
    assert "No files yet" in megatune("files list").err
    project.upload(b"a" * 1000, "[bold]a.txt")
    project.upload(b"b" * 2500, "b.txt")

    shown = megatune("files list").out

    assert all(text in shown for text in ("[bold]a.txt", "1.0 kB", "2.5 kB", "Total: 3.5 kB"))
    assert megatune("files list --json").json == project.get("/v1/files")["data"]


def test_a_mistyped_id_deletes_nothing_and_a_file_in_use_stays(megatune, project, tmp_path):
    free = project.upload(chat_rows())["id"]
    job = project.job(project.submit(script={"hold_at": 1, "release": str(tmp_path / "release")}))

    assert "file-typo" in megatune(f"files delete {free} file-typo", exits=2).err
    output = megatune(f"files delete {free} {job['training_file']} --json", exits=2)

    (tmp_path / "release").touch()
    assert [each["id"] for each in output.json] == [free]
    assert f"needed by job {job['id']}" in output.err
    assert free not in megatune("files list").out


def test_a_file_s_fields_are_shown_with_their_parts(megatune, project):
    file_id = project.upload(b'question,say\n"Where,\n[bold]\x1b?",Here\n', "a.csv")["id"]

    shown = megatune(f"files fields {file_id}")

    assert [line.split() for line in shown.out.splitlines()[1:]] == [
        ["question", "prompt", "Where,", "[bold]\\x1b?"],
        ["say", "Here"],
    ]
    assert "--column prompt=FIELD" in shown.err
    assert megatune(f"files fields {file_id} --method reinforcement --json").json["needs_columns"] is False
