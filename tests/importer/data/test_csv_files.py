"""A table gives the clean file's values, or a message that says what is wrong and where."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from bittrue import BittrueError
from bittrue.importer.data.reader import read_data

from helpers.data_files import inputs_at, labels_at

VALUES = [[1.5, -2, 300], [4, 0.25, 6], [7, 8, 9]]
CLEAN = "1.5,-2,300\n4,0.25,6\n7,8,9\n"


def written(text, key=""):
    Path("x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "x.csv" + key


def with_column(cells, at_start=True):
    rows = zip(cells, CLEAN.splitlines())
    return "".join(f"{cell},{row}\n" if at_start else f"{row},{cell}\n" for cell, row in rows)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (CLEAN, ""),
        (CLEAN.rstrip(), ""),
        ("a,b,c\n" + CLEAN, ""),
        ("# a,b,c\n" + CLEAN, ""),
        ('"a;1","b,2",größe\n' + CLEAN, ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.replace("\n", "\r"), ""),
        ("\n" + CLEAN.replace("\n", "\n \n") + ",,\n", ""),
        (CLEAN.replace("\n", ",\n"), ""),
        (CLEAN.replace(",", " , "), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace(",", "  "), ""),
        (CLEAN.replace(",", ";"), ""),
        (CLEAN.replace(",", ";").replace(".", ","), ""),
        ('"1,5","-2","3e2"\n4,",25",+6\n7,8,9\n', ""),
        (",0,1,2\n" + with_column("012"), ""),
        ("Unnamed: 0,a,b,c\n" + with_column("012"), ""),
        ("0,1,2\n" + CLEAN, ":header"),
        ("x1,x10,x2\n" + CLEAN, ":header"),
        ("a,b,c,note\n" + with_column(["", "odd", ""], at_start=False), ":a..c"),
        (CLEAN, ":no-header"),
        (with_column(["cat", "dog", "cat"]), ":2..4"),
        ("0,1,2,label\n" + with_column("570", at_start=False), ":1..3"),
        ("label,a,b,c\n" + with_column("570"), ":a..c"),
        ("label,400,410,420\n" + with_column("570"), ":header,2..4"),
    ],
)
def test_inputs(text, key):
    assert inputs_at(written(text, key), (3,)).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        ("0,1,2\n" + CLEAN, "", r"row 1 \(0, 1, 2\) can be a header or the first input.*x.csv:header.*x.csv:no-header"),
        ("1,2,3\n" + CLEAN, "", "can be a header or the first input"),
        ("2,0,1\n" + CLEAN, "", "can be a header or the first input"),
        ("x1,x10,x2\n" + CLEAN, "", "order of the file or in that of their headings"),
        (CLEAN + "1,2,\n", "", "row 4, column 3 is empty"),
        ("x,5,6\n" + CLEAN, "", "can be a header or the first input"),
        ("label,400,410,420\n" + with_column("570"), ":2..4", "x.csv:header,2..4"),
        (with_column("570"), "", r"has 4 values to a row.*x.csv:1\.\.3 or x.csv:2\.\.4"),
        (",a,b,c,d\n0,5,6,7,8\n", "", r"x.csv:a\.\.c or x.csv:b\.\.d"),
        (",0,1,2,3\n0,5,6,7,8\n", "", r"x.csv:2\.\.4 or x.csv:3\.\.5"),
        ("label,1,2,3\n" + with_column("570"), ":1..3", "with those headings, or with those numbers"),
        ("5,6\n7,8\n", "", "Put one whole input in each row"),
        (CLEAN + "1,2\n", "", r"row 4 has 2 value\(s\), and row 1 has 3"),
        ("My data\n" + CLEAN, "", "row 2 has 3 value"),
        (CLEAN + "1,,2\n", "", "row 4, column 2 is empty"),
        (CLEAN + ",,\n" + CLEAN, "", "row 4 has only empty cells"),
        (CLEAN + "1,nan,2\n", "", "row 4, column 2 holds 'nan'"),
        ("NA,NA,NA\n" + CLEAN, "", "row 1"),
        (CLEAN + "1,1_0,2\n", "", "row 4, column 2 holds '1_0'"),
        (CLEAN + "1,1e999,2\n", "", "row 4 holds a number that is too large"),
        (CLEAN + '1,"2,3\n', "", "row 4 is not valid CSV"),
        (CLEAN + '1,"1,200",2\n', "", "row 1 has '1.5' and row 4 has '1,200'"),
        ('5,"1,200",2\n', "", "decimal mark or separate thousands"),
        ("5;1.200;2\n", "", "decimal mark or separate thousands"),
        (CLEAN.encode("utf-16"), "", "not text in UTF-8"),
        ("a,b,c\n", "", "a header and no row"),
        (" \n\n", "", "only blank lines"),
        ("a,b,c\n" + CLEAN, ":a..d", "no column is 'd'"),
        (CLEAN, ":0..2", "counted from 1 to 3"),
    ],
)
def test_refused_inputs(text, key, message):
    with pytest.raises(BittrueError, match=f"x.csv.*{message}"):
        inputs_at(written(text, key), (3,))


def test_a_row_is_an_input_in_the_stated_layout():
    x = np.random.default_rng(0).normal(size=(5, 3, 2, 4)).astype(np.float32)
    np.savetxt("first.txt", x.reshape(5, -1))
    np.savetxt("last.csv", x.transpose(0, 2, 3, 1).reshape(5, -1), delimiter=",")
    assert np.array_equal(inputs_at("first.txt", (3, 2, 4)), x)
    assert np.array_equal(inputs_at("last.csv", (3, 2, 4), "hwc"), x)
    with pytest.raises(BittrueError, match="may have them last already"):
        inputs_at("last.csv", (4, 2, 3), "hwc")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("0\n2\n1\n", ""),
        ("0.0\n2.0\n1.0\n", ""),
        ("label\n0\n2\n1\n", ""),
        (",0\n0,0\n1,2\n2,1\n", ""),
        ("0\n0\n2\n1\n", ":header"),
        ("ant\nsea lion\nbee\n", ""),
        ("animal\nant\nsea lion\nbee\n", ""),
        ("file;kind\na.png;ant\nb.png;cat\nc.png;bee\n", ":kind"),
        ("5,0\n6,2\n7,1\n", ":2"),
    ],
)
def test_labels(text, key):
    assert labels_at(written(text, key), 3).tolist() == [0, 2, 1]


def test_one_hot_labels_that_start_as_a_header_would():
    assert labels_at(written("0,1\n1,0\n"), 2).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0\n0\n2\n1\n", "can be a header or a label, of which there would be 4 for 3 inputs"),
        ("ant\nbee\nant\ncat\n", "can be a header or a label"),
        ("2\nN/A\n1\n", "row 2, column 1 holds 'N/A'"),
        ("#DIV/0!\n2\n1\n", r"2 row\(s\) below its header \(#DIV/0!\)"),
        ("dog,cat\n1,0\n0,1\n1,0\n", "order of the file or in that of their headings"),
        ("file,kind\na.png,ant\nb.png,cat\nc.png,bee\n", "as in x.csv:kind"),
    ],
)
def test_refused_labels(text, message):
    with pytest.raises(BittrueError, match=message):
        labels_at(written(text), 3)


def test_memory_does_not_grow_with_the_table():
    np.savetxt("x.csv", np.full((1500, 100), 7), "%d", ",")
    tracemalloc.start()
    try:
        (array,) = read_data("x.csv", dict).inputs
        assert sum(int(piece.sum()) for piece in array.pieces(10)) == 7 * 150_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 150_000 * 2
