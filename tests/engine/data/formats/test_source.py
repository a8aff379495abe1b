import codecs
import gzip

import pytest

from megatune_engine.data import limits
from megatune_engine.data.formats import check_syntax, open_source, records
from megatune_engine.errors import DataError
from tests.engine.data.files import jsonl, read_fields, write

ROWS = [
    {"prompt": "Où est le café?", "completion": "“À gauche”"},
    {"prompt": "Price?", "completion": "5 €"},
]
CLEAN = {
    "train.jsonl": jsonl(ROWS),
    "train.json": f"[\n{jsonl(ROWS[:1])},{jsonl(ROWS[1:])}]\n",
    "train.csv": "prompt,completion\nOù est le café?,“À gauche”\nPrice?,5 €\n",
    "train.tsv": "prompt\tcompletion\nOù est le café?\t“À gauche”\nPrice?\t5 €\n",
}
SAVED = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def read_with_warnings(file):
    with open_source(file) as source:
        return [record.fields for record in records(source)], source.findings.warnings()


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name, way):
    assert read_fields(write(tmp_path, name, SAVED[way](CLEAN[name]))) == ROWS


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("cp1252", "¿Dónde está el baño? Größe, Åsa, smørrebrød, São João."),
        ("cp1250", "Zażółć gęślą jaźń. Proszę o pomoc, moja karta została zablokowana i nie mogę płacić."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy. Děkuji, přeji vám hezký den."),
        ("cp1250", "Első kérdés. Ma hűvös az idő."),
        ("cp1251", "Здравствуйте! Моя карта заблокирована, и я не могу оплатить покупку. Что мне делать?"),
        ("cp1253", "Καλημέρα σας. Η κάρτα μου έχει μπλοκαριστεί και δεν μπορώ να πληρώσω τον λογαριασμό."),  # noqa: RUF001
        ("cp1254", "Kartım çalışmıyor, yardım eder misiniz? Teşekkür ederim, çok sağ olun."),  # noqa: RUF001
        ("cp932", "こんにちは。カードが使えなくなりました。どうすればいいですか。教えてください。"),
        ("gb18030", "你好。我的银行卡不能用了。请问我应该怎么办。这个问题已经有一个星期了。"),
        ("cp949", "안녕하세요. 제 카드가 작동하지 않습니다. 어떻게 해야 하나요? 도와주세요."),
    ],
)
def test_a_windows_code_page_is_recognised_and_reported(tmp_path, page, text):
    rows = [{"text": text}]
    fields, (warning,) = read_with_warnings(write(tmp_path, "train.jsonl", jsonl(rows).encode(page)))
    assert fields == rows
    assert f"read as {page.upper()}" in warning
    assert text[:15] in warning
    assert "`encoding`" in warning


@pytest.mark.parametrize("encoding", [None, "cp1250"])
def test_a_hungarian_spreadsheet_keeps_its_double_acute_accents(tmp_path, encoding):
    """Read as Windows-1252, its bytes give õ and û, which are letters too."""
    rows = [
        {"prompt": "Milyen az erdő ősszel?", "completion": "Gyönyörű, a fű még zöld."},
        {"prompt": "Mikor jön a fűtésszerelő?", "completion": "Hétfőn délelőtt érkezik."},
    ]
    lines = ["prompt;completion", *(";".join(row.values()) for row in rows)]
    content = "\r\n".join(lines).encode("cp1250")
    fields, (warning,) = read_with_warnings(write(tmp_path, "train.csv", content, encoding))
    assert fields == rows
    assert "read as CP1250, which gives 'Milyen az erdő ősszel?" in warning
    assert "`encoding`" in warning


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("Windows-1252", "It’s £5 – a naïve résumé."),  # noqa: RUF001
        ("mac_roman", "Crème brûlée"),
        ("cp850", "Größe"),
    ],
)
def test_a_named_encoding_is_used_in_place_of_a_guess(tmp_path, encoding, text):
    content = gzip.compress(f"text\n{text}\n".encode(encoding))
    fields, (warning,) = read_with_warnings(write(tmp_path, "train.csv.gz", content, encoding))
    assert fields == [{"text": text}]
    assert text in warning


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_is_not_text_under_a_named_encoding(tmp_path, encoding, pack):
    file = write(tmp_path, "book.txt", pack("\ufeffCafé".encode(encoding)), encoding)
    assert read_with_warnings(file) == ([{"text": "Café"}], ())


@pytest.mark.parametrize("encoding", ["rot13", "hex", "klingon", "", "utf\0", "undefined", "unicode_escape"])
def test_a_name_that_is_no_text_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(DataError, match="is not a text encoding") as refusal:
        check_syntax(write(tmp_path, "train.jsonl", jsonl(ROWS), encoding))
    assert refusal.value.param == "encoding"


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "£1",
        "你",
        "plain",
        "BMW is a name that opens as a bitmap does, voilà",
        "\x1b[31mred\x1b[0m",
        "one page\fanother",
        "x +AGEAYgBj- is also UTF-7",
        "<meta charset=shift_jis> C:\\temp ~",
    ],
)
def test_a_short_utf8_file_is_read_as_it_is_with_no_warning(tmp_path, text):
    assert read_with_warnings(write(tmp_path, "note.txt", text)) == ([{"text": text}], ())


@pytest.mark.parametrize("offset", [2**20 - 2, 2**20 - 1, 2**20, 3_000_000])
def test_utf8_is_recognised_wherever_its_first_accent_falls(tmp_path, offset):
    rows = [{"text": "x" * (offset - len('{"text": "')) + "€"}]
    assert read_with_warnings(write(tmp_path, "train.jsonl", jsonl(rows))) == (rows, ())


@pytest.mark.parametrize(
    ("page", "text", "copies"), [("cp1252", "café", 1), ("cp1251", "Здравствуйте! Что мне делать?", 200)]
)
def test_an_accent_far_into_the_file_still_decides_its_encoding(tmp_path, page, text, copies):
    rows = [{"text": "plain " * 200_000}, *[{"text": text}] * copies]
    fields, (warning,) = read_with_warnings(write(tmp_path, "train.jsonl", jsonl(rows).encode(page)))
    assert fields == rows
    assert text[:15] in warning


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "sound_lines"), [("utf-8", 1), (None, 50_000)])
def test_mixed_encodings_are_refused_at_the_line(tmp_path, encoding, sound_lines, newline):
    line = '{"text": "café crème brûlée"}' + newline
    content = line.encode() * sound_lines + line.encode("cp1252")
    cause = rf"line {sound_lines + 1}: byte 0xE9 is not valid UTF-8.*mixes encodings.*`encoding`"
    with pytest.raises(DataError, match=cause):
        check_syntax(write(tmp_path, "train.jsonl", content, encoding))


@pytest.mark.parametrize(
    ("encoding", "content", "cause"),
    [
        ("cp1252", b"one\ntwo \x81", "line 2: byte 0x81 is not valid CP1252"),
        ("cp932", "一\n二".encode("cp932")[:-1], "line 2: byte 0x93 is not valid CP932"),
        ("utf-16", "one".encode("utf-16-le"), "line 1: .*not valid UTF-16"),
        ("utf-8", "one".encode("utf-16-le"), "line 1: a NUL byte"),
    ],
)
def test_bytes_that_are_not_in_the_named_encoding_are_refused(tmp_path, encoding, content, cause):
    with pytest.raises(DataError, match=f"{cause}.*`encoding`"):
        check_syntax(write(tmp_path, "book.txt", content, encoding))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no rows"),
        (b" \n\n", "has no rows"),
        (b"PK\x03\x04....", "xlsx data is damaged"),
        (b"\xd0\xcf\x11\xe0....", r"old Excel \(.xls\).* Save it as .*xlsx"),
        (b"%PDF-1.7", "a PDF"),
        (b'{"text": "a"}\n' + bytes(64), "line 2: a NUL byte"),
        (gzip.compress(b'{"text": "a"}\n' * 9)[:-9], "gzip data is damaged or cut short"),
        ('{"text": "a"}\n'.encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_what_is_not_a_training_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        check_syntax(write(tmp_path, "train.jsonl", content))


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED_BYTES", 2**20)
    with pytest.raises(DataError, match="unpacks to more than the limit"):
        check_syntax(write(tmp_path, "train.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 500_000)))
