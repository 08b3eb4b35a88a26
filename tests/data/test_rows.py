import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given, strategies as st

from vpo_jax.data import rows
from vpo_jax.data.rows import read_rows
from vpo_jax.errors import UserError

ROWS = [{"prompt": "A café, please;\nnow", "n": "1"}, {"prompt": 'Say "hi"', "n": "2"}]
CSV = 'prompt,n\n"A café, please;\nnow",1\n"Say ""hi""",2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=1, ensure_ascii=False)
SAVES = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(place.removeprefix(f"{folder}/"), row) for place, row in read_rows(folder / name, **options)]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    "name, text",
    [("x.CSV", CSV), ("x.jsonl", JSONL), ("x.Json", ARRAY), ("x.json", JSONL), ("x.jsonl", ARRAY), ("x", JSONL)],
    ids=["csv", "lines", "array", "lines named json", "array named jsonl", "no extension"],
)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, name, text, save):
    assert [row for _, row in read(tmp_path, name, SAVES[save](text))] == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "a;b\nx, y;1\n",
        "sep=;\na;b\nx, y;1\n",
        "a\tb\nx, y\t1\n",
        ' a , b \n"x, y",1\n,\n',
        'a,b,\n"x, y",1,\n',
        ',a,b\n0,"x, y",1\n',
    ],
)
def test_spreadsheet_dialects(tmp_path, text):
    assert [row for _, row in read(tmp_path, "x.csv", text)] == [{"a": "x, y", "b": "1"}]


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_that_is_not_utf_8_is_refused(tmp_path, encoding):
    with pytest.raises(UserError, match=r"x.csv, line \d: this is not UTF-8 text"):
        read(tmp_path, "x.csv", CSV.encode(encoding))


@pytest.mark.parametrize(
    "name, text, lines", [("x.csv", CSV, (3, 5)), ("x.jsonl", JSONL, (2, 3)), ("x.json", ARRAY, (3, 7))]
)
def test_places_count_physical_lines(tmp_path, name, text, lines):
    assert [place for place, _ in read(tmp_path, name, "\n" + text)] == [f"{name}, line {n}" for n in lines]


def test_an_object_is_records_keyed_by_id_or_one_record(tmp_path):
    assert read(tmp_path, "x.json", '{"a": {"n": 1},\n"b" : {"n": 2}}') == [
        ("x.json, line 1 (id 'a')", {"id": "a", "n": 1}),
        ("x.json, line 2 (id 'b')", {"id": "b", "n": 2}),
    ]
    assert read(tmp_path, "x.json", '{"a": {"n": 1}, "b": 2}') == [("x.json, line 1", {"a": {"n": 1}, "b": 2})]


def test_parquet(tmp_path):
    import pyarrow.parquet

    path = tmp_path / "x.PARQUET"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS * 50), path)
    assert list(read_rows(path)) == [(f"{path}, row {i}", row) for i, row in enumerate(ROWS * 50, 1)]
    with pytest.raises(UserError, match="row 1: the record is over the limit"):
        list(read_rows(path, max_size=10))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("x.jsonl", "", "no records"),
        ("x.json", "[]", "no records"),
        ("x.csv", "a,b\n", "no records"),
        ("x.jsonl", '{"a": 1}\n{"a": \n', "line 2: not valid JSON"),
        ("x.jsonl", '{"a": 1} {"a": 2}', "line 1: text follows"),
        ("x.jsonl", '{"a": 1}\n[1]\n', "line 2: a record must be an object"),
        ("x.jsonl", '{"a": 1}\n' + '{"a":' * 100_000, "line 2: not valid JSON"),
        ("x.jsonl", b'{"a": 1}\n{"a": "\xe9"}\n', "line 2: this is not UTF-8"),
        ("x.json", '[{"a": 1},\n\n{"a" 2}]', "line 3: not valid JSON"),
        ("x.json", '{"a": {},\n"a": {}}', "line 2: the id 'a' is used twice"),
        ("x.csv", "a,b\n1,2\n1,2,3\n", "line 3: column 3 has a value but no name"),
        ("x.csv", 'a,b\n"1,2\n3,4\n', "line 2: not valid CSV"),
        ("x.csv", "a,a\n1,2\n", "line 1: the header names a column twice"),
        ("x.csv", b"PK\x03\x04", "workbook"),
        ("x.parquet", "a,b", "not a valid parquet file"),
        ("x.doc", "Hello", "unknown format"),
    ],
    ids=range(16),
)
def test_a_fault_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "name, text",
    [("x.jsonl", '{"a": 1}\n{"a": "%s"}'), ("x.json", '[{"a": 1},\n{"a": "%s"}]'), ("x.csv", 'a\n"%s"')],
)
def test_a_record_over_the_limit_is_refused(tmp_path, name, text):
    assert read(tmp_path, name, text % ("x" * 200_000))
    with pytest.raises(UserError, match="line 2: the record is over the limit of 1,000 characters"):
        read(tmp_path, name, text % ("x" * 1001), max_size=1000)


def test_a_json_document_has_its_own_limit(tmp_path, monkeypatch):
    assert len(read(tmp_path, "x.json", json.dumps(ROWS * 50), max_size=100)) == 100
    monkeypatch.setattr(rows, "_MAX_DOCUMENT_SIZE", 1000)
    with pytest.raises(UserError, match="limited to 1,000 characters"):
        read(tmp_path, "x.json", json.dumps(ROWS * 50), max_size=100)


@given(
    name=st.sampled_from(["x.csv", "x.json", "x.jsonl"]),
    content=st.binary(max_size=40) | st.text('{}[]":,;a1 \n\r\0', max_size=30),
)
def test_any_bytes_give_rows_or_a_user_error(tmp_path_factory, name, content):
    try:
        assert all(isinstance(row, dict) for _, row in read(tmp_path_factory.getbasetemp(), name, content))
    except UserError as error:
        assert name in str(error)


def test_local_text_files_need_nothing_heavy(tmp_path):
    (tmp_path / "x.csv").write_text(CSV, encoding="utf-8")
    program = (
        "import sys; sys.modules.update(datasets=None, pyarrow=None, jax=None)\n"
        "from vpo_jax.tasks.records import read_records\n"
        "from vpo_jax.tasks.registry import make_task\n"
        "print(len(read_records(make_task(lambda record, answer: 1), sys.argv[1])))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "x.csv"], text=True) == "2\n"


@pytest.mark.parametrize(
    ("text", "cells"), [('a, b, c\nx, y, "1, 2"\n', ["x", "y", "1, 2"]), ("a,b\nx, indented\n", ["x", " indented"])]
)
def test_a_space_after_the_separator_is_dropped_only_if_the_header_has_it_too(tmp_path, text, cells):
    (tmp_path / "typed.csv").write_text(text)
    ((_, row),) = read_rows(tmp_path / "typed.csv")
    assert list(row.values()) == cells


@pytest.mark.parametrize(
    ("text", "questions"),
    [
        ('"Ten" minus one is what?\t9\nTwo?\t2\n', ['"Ten" minus one is what?', "Two?"]),
        ('"A" or "B"\t1\nIs 5" long?\t2\n', ['"A" or "B"', 'Is 5" long?']),
        ('"Say ""hi""\nnow"\t1\n', ['Say "hi"\nnow']),  # as a spreadsheet saves it
        ('"def f():\n\treturn 1\n\t\t"\t1\n', ["def f():\n\treturn 1\n\t\t"]),
    ],
)
def test_quotes_in_a_tab_separated_file(tmp_path, text, questions):
    assert [row["q"] for _, row in read(tmp_path, "x.tsv", f"q\ta\n{text}")] == questions


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", ", "])
@pytest.mark.parametrize("rows", ['"Five is|5\nTwo|2\n\nSix inches: 6"|6', 'Five|"5\nTwo|2\nSix|6"', '"Five|5\nTwo|2'])
def test_a_stray_quote_never_joins_rows(tmp_path, delimiter, rows):
    with pytest.raises(UserError, match=r"line 3: .*quote"):
        read(tmp_path, "x.csv", f"q|a\nOne|1\n{rows}\n".replace("|", delimiter))


def test_verse_with_a_comma_on_each_line_is_one_cell(tmp_path):
    verse = "Rain falls,\nwind, too\nand stops"
    assert read(tmp_path, "x.csv", f'q,a\n"{verse}",1\n') == [("x.csv, line 2", {"q": verse, "a": "1"})]


@pytest.mark.parametrize("cell", ["70.000", "70,000", "-1.250 €"])
def test_thousands_or_decimals_between_semicolons(tmp_path, cell):
    text = f"question;answer\nHalf?;2,5\nProfit?;{cell}\n"
    with pytest.raises(UserError, match=f"line 3: the cell '{cell}' of column 'answer' is ambiguous"):
        read(tmp_path, "x.csv", text)
    for clear in (text + "Quarter?;0.25\n", text.replace(";", "\t")):
        assert read(tmp_path, "x.csv", clear)[1][1]["answer"] == cell


@pytest.mark.parametrize("orient", [None, "records", "index", "split", "table"])
@pytest.mark.parametrize("index", [[7, 3], ["first", "second"]])
def test_a_data_frame_as_pandas_writes_it(tmp_path, orient, index):
    import pandas

    records = [row | {"extra": {"a": [1]}} for row in ROWS]
    found = read(tmp_path, "x.json", pandas.DataFrame(records, index).to_json(orient=orient))
    assert [{key: row[key] for key in row.keys() - {"id", "index"}} for _, row in found] == records


def test_a_wrapped_list_is_records_but_a_record_with_a_list_is_one(tmp_path):
    wrapped = read(tmp_path, "x.json", json.dumps({"canary": "...", "examples": ROWS}))
    assert wrapped == [("x.json, row 1", ROWS[0]), ("x.json, row 2", ROWS[1])]
    for record in ({"prompt": "Go on.", "examples": ROWS}, {"messages": ROWS}, {"data": [1, 2]}):
        assert read(tmp_path, "x.json", json.dumps(record)) == [("x.json, line 1", record)]


def test_nested_parquet_fields_are_plain_dicts_and_lists(tmp_path):
    import pandas
    import pyarrow.parquet

    record = {  # as veRL's scripts write it
        "prompt": [{"role": "user", "content": "Hi"}],
        "reward_model": {"style": "rule", "ground_truth": {"target": 3, "numbers": [1, 2]}},
        "extra_info": {"index": 0, "tools_kwargs": {"a": {"create_kwargs": {"x": [[0.5]]}}}},
    }
    pandas.DataFrame([record]).to_parquet(tmp_path / "x.parquet")
    ((_, row),) = read_rows(tmp_path / "x.parquet")
    assert row == record == json.loads(json.dumps(row))
    maps = pyarrow.array([[[("a", 1)]]], pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.int8())))
    pyarrow.parquet.write_table(pyarrow.table({"extra_info": maps}), tmp_path / "x.parquet")
    assert next(read_rows(tmp_path / "x.parquet"))[1] == {"extra_info": [{"a": 1}]}


@pytest.mark.parametrize(
    "title", ["Sales report;\n;\n", "# Exported: 5 July, 2022\n# Source: x\n", "Our questions\n\n"]
)
def test_titles_above_the_header_are_skipped(tmp_path, title, caplog):
    assert read(tmp_path, "x.csv", f"{title}q;a\nOne;1\n") == [("x.csv, line 4", {"q": "One", "a": "1"})]
    assert "line 3 is read as the header" in caplog.text


@pytest.mark.parametrize("last", ["Total;;1", ";Grand total:;1.234,5 €", "TOTALS;;"])
def test_a_row_of_totals_is_refused(tmp_path, last):
    with pytest.raises(UserError, match="line 3: this looks like a row of totals"):
        read(tmp_path, "x.csv", f"id;q;a\n1;One;1\n{last}\n")
    assert len(read(tmp_path, "x.csv", f"id;q;a\n{last}\nTotal;Gesamt;1\n")) == 2


def test_a_single_column_has_no_title(tmp_path):
    assert read(tmp_path, "x.csv", 'my prompt\n"Hi,you"\nGo on\n')[0][1] == {"my prompt": "Hi,you"}
