import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from megatune_cli.data.joining import join
from megatune_cli.errors import CommandError, InputError
from megatune_cli.job_file import JobFile, TrainingData
from megatune_cli.job_request import find_data
from tests.engine.models.local_hub import running_hub

pytestmark = pytest.mark.usefixtures("terminal")

HUB_LAYOUT = [
    "README.md",
    "data/train-00000-of-00002.parquet",
    "data/train-00001-of-00002.parquet",
    "data/validation-00000-of-00001.parquet",
    "data/test-00000-of-00001.parquet",
]


def write(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def chosen(*sources, read=lambda path: path.read_text(), **job):
    data = find_data(JobFile(training_files=[TrainingData(source) for source in sources], **job))
    return [read(path) for path, _ in data.training], [read(path) for path in data.validation]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as server:
        server.first_commit = server.push(write(tmp_path / "first", ["old.jsonl"]), "datasets/org/set")
        server.push(write(tmp_path / "second", HUB_LAYOUT), "datasets/org/set")
        yield server


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        (["a.jsonl", "b.JSONL.gz"], [], ["README.md", "._a.jsonl", "_SUCCESS", ".git/c.jsonl", "make.py"]),
        (["contest.csv", "trainers.csv"], [], ["test.csv", "LICENSE.txt"]),
        (["Train/a.txt", "Train/test_tubes.txt"], ["val/a.txt"], ["notes.txt", "more/notes.md"]),
        (["training_data_train.jsonl"], [], ["training_data_test.jsonl"]),
        (["unit_test_gen_train_v2.jsonl"], [], ["unit_test_gen_test_v2.jsonl"]),
        (["training/train.jsonl"], ["training/dev_01.jsonl.gz"], ["training/test.jsonl"]),
        (["trainset.csv"], ["valset.csv"], ["testset.csv"]),
        (["train_sft-00000-of-00001.parquet"], [], ["test_sft-00000-of-00001.parquet"]),
        (HUB_LAYOUT[1:3], HUB_LAYOUT[3:4], [HUB_LAYOUT[0], HUB_LAYOUT[4]]),
    ],
)
def test_a_folder_s_shards_are_found_and_split_by_their_names(tmp_path, training, validation, others):
    write(tmp_path / "[set]", training + validation + others)
    assert chosen("[set]/") == (training, validation)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            ["main/train.parquet", "socratic/train.parquet"],
            "may not be shards of one dataset.*such as 'set/main'",
        ),
        (["a.csv", "a.jsonl"], r"such as 'set/\*.csv'"),
        (["train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"], "train_gen, train_sft"),
        (["README.md", "photo.png"], "holds no data"),
        ([f"{number}.jsonl" for number in range(1025)], "over 1,024 files"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_refused(tmp_path, names, message):
    write(tmp_path / "set", names)
    with pytest.raises(InputError, match=message):
        chosen("set")


def test_a_source_s_validation_split_gives_way_and_the_choice_is_told(tmp_path, capsys):
    write(tmp_path / "set", ["train.csv", "valid.csv", "test.csv"])
    assert chosen("set") == (["train.csv"], ["valid.csv"])
    assert "training on train; validating on validation; leaving out test" in capsys.readouterr().err
    assert chosen("set", validation_split=0.1) == (["train.csv"], [])
    assert "leaving out test, validation" in capsys.readouterr().err
    assert chosen("set", validation_file="set/test.csv") == (["train.csv"], ["test.csv"])
    assert chosen("set", "set/t*t.csv") == (["train.csv", "test.csv"], [])


def test_a_split_that_is_put_to_another_use_gets_a_warning(tmp_path, capsys):
    write(tmp_path / "set", ["a/train.csv", "a/test.csv", "b/test.csv"])
    assert chosen("set/a/*.csv") == (["a/test.csv", "a/train.csv"], [])
    assert "several splits together: test, train" in capsys.readouterr().err
    assert chosen("set/b") == (["b/test.csv"], [])
    assert "has no train split, so its test split is used" in capsys.readouterr().err
    with pytest.raises(InputError, match="must stand alone"):
        chosen("set/**.csv")


def test_a_saved_dataset_s_empty_split_is_left_out():
    rows = datasets.Dataset.from_dict({"text": ["a"]})
    datasets.DatasetDict(train=rows, validation=rows.select([])).save_to_disk("saved")
    assert chosen("saved", read=lambda path: path.parent.name) == (["train"], [])
    with pytest.raises(InputError, match="no rows"):
        chosen("saved/validation")


def test_a_saved_dataset_gives_the_shards_that_it_lists_here_and_on_the_hub(tmp_path, hub):
    def texts(path):
        return pa.ipc.open_stream(path).read_all()["text"].to_pylist()

    splits = {"train": ["a", "b"], "validation": ["c"], "test": ["d"]}
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()}
    )
    saved.save_to_disk("saved", num_shards={"train": 2})
    datasets.load_from_disk("saved").map(lambda row: {"text": "from a cache file"})
    hub.push(tmp_path / "saved", "datasets/org/saved")

    for source in ("saved", "hf://datasets/org/saved"):
        assert chosen(source, read=texts) == ([["a"], ["b"]], [["c"]])
    assert chosen("saved/test", read=texts) == ([["d"]], [])

    (tmp_path / "saved/test/state.json").write_text(
        json.dumps({"_data_files": [{"filename": "../../secret"}]})
    )
    with pytest.raises(InputError, match="not as `save_to_disk` writes it"):
        chosen("saved/test")


@pytest.mark.parametrize(
    ("path", "training", "validation"),
    [
        ("", HUB_LAYOUT[1:3], HUB_LAYOUT[3:4]),
        ("/data/", HUB_LAYOUT[1:3], HUB_LAYOUT[3:4]),
        ("/data/test-00000-of-00001.parquet", HUB_LAYOUT[4:], []),
        ("/**/train-*", HUB_LAYOUT[1:3], []),
        ("@{first}", ["old.jsonl"], []),
    ],
)
def test_of_a_dataset_on_the_hub_only_what_is_chosen_is_downloaded_and_once(hub, path, training, validation):
    address = "hf://datasets/org/set" + path.format(first=hub.first_commit)
    assert chosen(address) == chosen(address) == (training, validation)
    assert hub.downloaded == training + validation


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/org/typo", "has no dataset"),
        ("hf://datasets/org/set@gone", "names a revision"),
        ("hf://datasets/org/set/data/typo.csv", "There is no file at hf://datasets/org/set/data/typo.csv"),
        ("hf://datasets/org/set/typo/*.csv", "There is no file at"),
        ("hf://datasets/squad", "OWNER/NAME"),
        ("hf://org/model/a.jsonl", "starts with hf://datasets/"),
    ],
)
def test_a_wrong_address_is_named(hub, address, message):
    with pytest.raises(InputError, match=message):
        chosen(address)


def test_a_gate_and_a_hub_in_trouble_are_told_apart(hub):
    hub.gated = True
    with pytest.raises(InputError, match="is gated"):
        chosen("hf://datasets/org/set")
    hub.statuses = [500]
    with pytest.raises(CommandError, match="answered 500"):
        chosen("hf://datasets/org/set")


def test_joined_shards_hold_every_row_in_order(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf{"n":1}')
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'\xef\xbb\xbf{"n":2}\n'))
    assert join([tmp_path / "a.jsonl", tmp_path / "b.jsonl.gz"], tmp_path).read_text().split() == [
        '{"n":1}',
        '{"n":2}',
    ]

    labels = datasets.Features({"n": datasets.ClassLabel(names=["no", "yes", "maybe"])})
    datasets.Dataset.from_dict({"n": [0]}, features=labels).save_to_disk("saved")
    pyarrow.feather.write_feather(pa.table({"n": [1]}), "b.arrow")
    pyarrow.parquet.write_table(pa.table({"n": [2]}), "c.parquet")
    shards = [*tmp_path.glob("saved/*.arrow"), tmp_path / "b.arrow", tmp_path / "c.parquet"]
    table = pyarrow.parquet.read_table(join(shards, tmp_path))
    assert table["n"].to_pylist() == [0, 1, 2]
    assert datasets.Features.from_arrow_schema(table.schema) == labels


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.parquet", b"cut short", "b.parquet cannot be read"),
        ("b.arrow", None, "b.arrow has other columns"),
        ("b.csv", b"n\n1", "join these yourself"),
        ("b.jsonl", "{}".encode("utf-16"), "b.jsonl is not UTF-8"),
        ("b.jsonl.gz", gzip.compress(b"{}" * 99)[:-9], "b.jsonl.gz is damaged"),
    ],
)
def test_shards_that_cannot_be_joined_are_named(tmp_path, name, content, message):
    pyarrow.parquet.write_table(pa.table({"n": [1]}), "a.parquet")
    (tmp_path / "a.jsonl").write_text("{}")
    pyarrow.feather.write_feather(pa.table({"m": [1]}), "b.arrow")
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        join([tmp_path / ("a.jsonl" if "jsonl" in name else "a.parquet"), tmp_path / name], tmp_path)
