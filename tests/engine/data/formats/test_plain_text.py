import pytest

from megatune_engine.data.formats import check_syntax
from megatune_engine.errors import DataError
from tests.engine.data.files import read_records, write


@pytest.mark.parametrize("gap", ["\n\n", "\n", " ", ""])
def test_passages_hold_the_whole_text_and_only_the_last_one_ends(tmp_path, gap):
    text = gap.join(f"Sentence{number},continued." for number in range(900))
    passages = read_records(write(tmp_path, "book.txt", text + "\n"))
    assert "".join(passage.fields["text"] for passage in passages) == text
    assert max(len(passage.fields["text"]) for passage in passages) <= 4000
    assert [passage.continues for passage in passages] == [True] * (len(passages) - 1) + [False]
    if gap:
        assert all(passage.fields["text"].strip().endswith("continued.") for passage in passages)


def test_prose_under_an_unknown_name_is_not_guessed_at(tmp_path):
    with pytest.raises(DataError, match=r"format cannot be told.*named \.txt"):
        check_syntax(write(tmp_path, "notes.dat", "Once upon a time, a file.\nIt had no rows.\nThe end.\n"))
