import csv
import json
import re

import numpy as np
import pytest

from swe2_trl.errors import InputError
from swe2_trl.tables import labels, numbers, read_table


@pytest.fixture
def column(tmp_path):
    def read(values, delimiter=None):
        path = tmp_path / ("a.csv" if delimiter else "a.jsonl")
        with path.open("w", encoding="utf-8", newline="") as file:
            if delimiter:
                csv.writer(file, delimiter=delimiter).writerows([("id", "x"), *enumerate(values)])
            else:
                file.writelines(json.dumps({"x": value}) + "\n" for value in values)
        return read_table(path, columns=["x"])["x"]

    return read


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.234", "2", "1e-3", ".5"], [1.234, 2, 0.001, 0.5]),
        (["1,234", "0,5", "1,5E-3"], [1.234, 0.5, 0.0015]),
        (["1,234", "1,234.5"], [1234, 1234.5]),
        (["1.234", "1.234,5", "1\u00a0000"], [1234, 1234.5, 1000]),
        (["$3.28", " 12.83 USD ", "-$1", "\u22122"], [3.28, 12.83, -1, -2]),
        (["50.9%", "7 %"], [0.509, 0.07]),
        (["", "NA", None, 3, 0.5], [np.nan, np.nan, np.nan, 3, 0.5]),
        ([True, "TRUE"], [1, 1]),
    ],
)
def test_numbers_as_people_write_them(column, values, expected):
    np.testing.assert_allclose(numbers(column(values), {"true": 1}), expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["7", "1,234"], "line 2: `x` is '1,234'. That could be 1.234 or 1234"),
        (["0.5", "0,5"], "Use one decimal mark"),
        (["$1", "2 €"], "another currency"),
        *(([value], "line 1: `x` is") for value in ("about 3", "1_000", "1.2.3", "1 2", "inf", "#DIV/0!", True, [1])),
        ([10**400], "Expected a number"),
    ],
)
def test_doubtful_numbers_are_refused(column, values, message):
    with pytest.raises(InputError, match=re.escape(message)):
        numbers(column(values))


def test_a_point_may_group_thousands_in_a_file_with_semicolons(column):
    assert list(numbers(column(["950", "1.234"], ","))) == [950, 1.234]
    assert list(numbers(column(["0.95", "1.234"], ";"))) == [0.95, 1.234]
    with pytest.raises(InputError, match=r"line 3.*could be 1\.234 or 1234"):
        numbers(column(["950", "1.234"], ";"))


def test_labels_that_look_the_same_are_the_same(column):
    assert labels(column([7, 7.0, " 7 ", "007", "e\u0301", "é"])) == ["7", "7", "7", "007", "é", "é"]


@pytest.mark.parametrize("value", [None, " ", float("nan"), {"id": 1}])
def test_a_missing_label_is_refused(column, value):
    with pytest.raises(InputError, match="line 2: `x` is"):
        labels(column(["a", value]))
