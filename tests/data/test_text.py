"""Decoding text, and its line ends."""

import csv
import io

import pytest
from reading import concatenated, listed, read, splits, text

from trainkit import TrainkitError
from trainkit.data.encoding import Encoding
from trainkit.data.splits import Splits

ENCODINGS = {"shift_jis": "大阪", "gb18030": "上海", "euc_kr": "서울", "cp1251": "Тверь", "cp1252": "Malmö"}


@pytest.mark.parametrize(("encoding", "town"), ENCODINGS.items())
def test_another_encoding_is_refused_by_its_line(encoding, town):
    with pytest.raises(TrainkitError, match=r"table\.csv, line 3: this is not UTF-8.*data\.csv\.encoding"):
        read(text(f"town,y\nBern,0\n{town},1\n".encode(encoding)))


@pytest.mark.parametrize(("encoding", "town"), [*ENCODINGS.items(), ("utf-16-le", "Malmö")])
def test_another_encoding_is_read_when_it_is_named(encoding, town):
    assert listed(text(f"town,y\n{town},1\n".encode(encoding)), csv={"encoding": encoding})["town"] == [town]


def test_utf_16_without_its_mark_is_not_guessed():
    with pytest.raises(TrainkitError, match=r"line 1.*data\.csv\.encoding"):
        read(text("town,y\nBern,0\n".encode("utf-16-le")))


def test_a_byte_order_mark_comes_before_the_key():
    assert listed(text("town\nMalmö\n".encode("utf-8-sig")), csv={"encoding": "cp1252"}) == {"town": ["Malmö"]}


def test_a_nul_in_one_cell_changes_no_other():
    assert listed(text("a,b\nx\0,1.5\ny,2.5\n")) == {"a": ["x\0", "y"], "b": [1.5, 2.5]}


def test_a_vocabulary_must_be_utf_8():
    fields = {"town": {"vocabulary": text("Bern\nMalmö\n".encode("cp1252"), "towns.txt")}}
    with pytest.raises(TrainkitError, match=r"towns\.txt, line 2.*Save data\.fields\.town\.vocabulary as UTF-8"):
        read(text("town\nBern\n"), fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blocks_may_end_anywhere(end, encoding, monkeypatch):
    rows = [["note", "y"], ["é\r\nb", 1], ["c\rd\ne", 2], ["大", 3]]
    content = io.StringIO()
    csv.writer(content, lineterminator=end, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    path = text(content.getvalue().encode(encoding))
    for block in range(1, 12):
        monkeypatch.setattr("trainkit.data.readers.tabular.text._BLOCK", block)
        found = listed(path, {"note": "note", "y": "y"}, cache=False)
        assert found == {"note": [row[0] for row in rows[1:]], "y": [1, 2, 3]}


def test_weights_of_the_first_reader_keep_its_line_ends():
    config = splits(text('tag,y\r\n"a\r\nb",1\r\n'), {"tag": {"category": True}}).config
    saved = {"vocabularies": {"tag": ["a\nb"]}, "statistics": {}, "widths": {}, "floats": []}
    source = Splits(config, 0, Encoding.from_json(saved, None)).get("train")
    assert concatenated(source.batches(0, 0, 0, 1))["tag"].tolist() == [0]
