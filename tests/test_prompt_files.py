import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eraselab import prompt_files
from eraselab.core import Case
from eraselab.errors import BadInput
from eraselab.prompt_files import read_prompts

EXPECTED = [Case(3, "a fox, running", 7, "fox"), Case(5, "un café", 9, "")]


def read(tmp_path, content, name="prompts.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path).cases


@pytest.mark.parametrize(
    "content",
    [
        'case_number,prompt,seed,concept\n3,"a fox, running",7,fox\n5,un café,9,\n',
        "\ufeffCase Number;Prompt;Evaluation_Seed;Class\r\n3;a fox, running;7;fox\r\n5;un café;9;\r\n",
        "case_number\tprompt\tseed\tartist\r3\ta fox, running\t7\tfox\r5\tun café\t9",
        'sep=,\nMy prompts,,,\n\n,case_number,prompt,seed,concept,\n0,3,"a fox, running",7.0,fox,\n'
        ",,,,\n1,5,un café,9,,\n",
        '"case_number", "prompt", "seed", "concept"\n3, "a fox, running", 7, fox\n5, un café , 9, \n',
        "prompt\n\nseed|prompt|case_number|concept\n7|a fox, running|3|fox\n"
        "seed|prompt|case_number|concept\n9|un café|5|\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_words_that_pandas_takes_for_missing_stay_prompts(tmp_path):
    words = ["None", "NA", "", "null", "nan", "1e3"]
    assert [c.prompt for c in read(tmp_path, "prompt,seed\n" + "".join(f"{w},1\n" for w in words))] == words
    assert [c.prompt for c in read(tmp_path, 'prompt\nNone\n""\n\na, b; c\n')] == ["None", "", "a, b; c"]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    cases = read(tmp_path, 'a "fox\n\n red, prompt, blue \nNA\n', "prompts.txt")
    assert cases == [Case(0, 'a "fox', 0), Case(1, "red, prompt, blue", 1), Case(2, "NA", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,seed\na fox,1\n", "no column headed 'prompt'"),
        ("seed,prompt\n1,a fox, running\n", "line 2: more cells than headings"),
        ("prompt,seed\na fox,1\nTotal\n", "line 3: 1 cells"),
        ("prompt,seed\na fox,\n", "line 2: seed must be"),
        ("prompt;seed\na fox;1.000\n", "not '1.000'"),
        ("prompt,seed\na fox,1.2E+09\n", "seed must be"),
        ("prompt,seed\na fox,4294967296\n", "seed must be"),
        ("prompt,case_number\na,1\nb,1\n", "used twice"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ('prompt,seed\n"a fox,1\nb,2\n', "line 2: broken quoting"),
        ("prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("prompt\na\n".encode("utf-16-le"), "not UTF-8"),
        ("prompt,seed\n", "holds no prompts"),
        ("", "holds no prompts"),
    ],
)
def test_ambiguous_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content)


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_BYTES", 10)
    with pytest.raises(BadInput, match="limit"):
        read(tmp_path, "prompt\na long prompt\n")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.text('ab ,;|\t"\n=é🦊').map(str.strip), st.integers(0, 2**32 - 1)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, separator, quoting):
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows([("prompt", "seed"), *rows])
    assert [(case.prompt, case.seed) for case in read(tmp_path_factory.getbasetemp(), text.getvalue())] == rows
