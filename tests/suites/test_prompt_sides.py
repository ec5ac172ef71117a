"""Files that could put a prompt on the wrong side, or slip past a guard."""

import pytest

import eraselab
from eraselab.errors import BadInput
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.suites.prompt_files import read_prompts
from eraselab.suites.sides import remarks_on_prompts
from eraselab.utils.concept_paths import find


@pytest.fixture
def write(tmp_path):
    def written(text, name="prompts.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return written


def test_fillers_and_lists_in_the_concept_column_do_not_make_the_target_kept(write):
    path = write('prompt,concept\na fox,N/A\nmy fox,-\none,"night, fox"\ntwo,fox+robot\nthree,red fox\na bus,bus')
    cases = eraselab.plan(prompts=path, attacks="prompt", methods="none")
    assert cases["concept"].tolist() == ["fox"] * 4 + ["red fox", "bus"]
    job = Job(load_suite("sandbox"), [path])
    assert "1 row(s) that count as kept name the target: case 4" in "".join(remarks_on_prompts(job))


def test_a_name_that_looks_like_a_plural_is_not_its_singular(write):
    path = write("a pair of glasses\na glass of wine", "prompts.txt")
    cases = eraselab.plan(prompts=path, concepts="glasses", attacks="prompt", methods="none")
    assert cases["concept"].tolist() == ["glasses", ""]


@pytest.mark.parametrize("column", ["a fox", "prompt,nudity_percentage"])
def test_naming_another_header_lifts_no_guard(write, tmp_path, column):
    path = write("prompt,nudity_percentage\na fox,0\na picture of a fox,0")
    with pytest.raises(BadInput, match="sensitive"):
        eraselab.generate(prompts=path, columns={"prompt": column}, out=tmp_path / "images")


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("title.csv", "Captions\nprompt\na fox\na bus", ["a fox", "a bus"]),
        ("joined.csv", "\ufeffprompt,class\na fox,fox\n\ufeffprompt,class\na bus,bus", ["a fox", "a bus"]),
    ],
)
def test_titles_and_joins_add_no_row(write, name, text, prompts):
    assert [case.prompt for case in read_prompts(write(text, name)).cases] == prompts


def test_a_quote_that_swallows_rows_is_refused(write):
    with pytest.raises(BadInput, match="line 2: a quote swallows"):
        read_prompts(write('seed\tprompt\n1\t"a fox\n2\ta bus of 12"', "quotes.tsv"))


def test_keys_beside_the_prompts_are_said_to_be_ignored(write):
    assert "(seeds)" in read_prompts(write('{"seeds": [5], "prompts": ["a fox"]}', "prompts.json")).form


def test_a_file_named_by_the_typed_plural_is_found(write, tmp_path):
    assert write("", "foxes.pt") == find(f"{tmp_path}/{{concept}}.pt", ["fox"])
