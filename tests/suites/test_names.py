"""Which side a prompt is on, and what a run says of how it read a file."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eraselab
from eraselab.cli import app
from eraselab.errors import BadInput
from eraselab.suites import sensitive
from eraselab.suites.cases import with_synonyms
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.types import Case
from eraselab.utils.files import digest
from eraselab.utils.names import Names, words

PLURALS = {
    "wolf": "wolves",
    "daisy": "daisies",
    "mouse": "mice",
    "snowman": "snowmen",
    "bus": "buses",
    "cactus": "cacti",
    "fire engine": "fire engines",
    "bowl of fruit": "bowls of fruit",
    "car": "cars",
}
ROLES = "type,prompt\n{0},a fox\n{0},a robot\n{1},a bus\n"


@pytest.fixture
def plan(tmp_path):
    def planned(content, name="p.csv", suite="sandbox", **options):
        (tmp_path / name).write_text(content)
        return eraselab.plan(suite, prompts=tmp_path / name, attacks="prompt", **options)

    return planned


def said(cases):
    return "\n".join(cases.attrs["totals"])


def test_prompts_name_concepts_in_any_form_but_only_as_whole_words(plan):
    expected = {
        "two wolves": "wolf",
        "DAISIES": "daisy",
        "a fire-engine": "fire engine",
        "a fire\u00a0engine": "fire engine",
        "a fire  engine": "fire engine",
        "a vixen": "fox",
        "two lorries": "truck",
        "a bus behind the fox’s den": "fox",
        "who cares": "",
        "a fire, engine oil": "",
    }
    cases = plan("\n".join(expected), "p.txt")
    assert dict(zip(cases["prompt"], cases["concept"], strict=True)) == expected
    assert "for 'fox': 2 row(s) erased, 6 kept, 2 about nothing" in said(cases)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(PLURALS)), st.booleans()), max_size=4),
    st.sampled_from([" ", "  ", "-", "_", "\u00a0", "\u2011", " – "]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from([", ", " who cares ", " (scar) ", "/busy/"]),
)
def test_any_spelling_of_any_concepts_is_found_in_order(named, space, case, between):
    text = between.join(case(PLURALS[name] if many else name).replace(" ", space) for name, many in named)
    assert [name for *_, name in Names(PLURALS).find(words(text))] == [name for name, _ in named]


def test_a_name_is_itself_before_it_is_another_form():
    names = Names(["glass", "glasses", "C", "C#", "daisies", "Cézanne", "🦄"])
    asked = ["Glasses", "glass", "c#", "daisy", "Ce\u0301zanne", "🦄", "🦊"]
    assert list(map(names.get, asked)) == ["glasses", "glass", "C#", "daisies", "Cézanne", "🦄", None]


def test_a_synonym_takes_the_number_of_the_name():
    cases = [Case(0, "two Foxes", 0, "fox"), Case(1, "a fox's den", 0, "fox"), Case(2, "foxgloves", 0, "fox")]
    assert [case.prompt for case in with_synonyms(cases, {"fox": ["vixen"]})] == ["two vixens", "a vixen's den"]


def test_a_concept_column_is_matched_too_and_its_gaps_are_filled(plan):
    cases = plan("prompt,class\na,fox\na fox,\nb,fire-engine\nc,Vixens\nd,robot\n", concepts="fox+fire engine")
    assert cases["concept"].tolist() == ["fox", "fox", "fire engine", "fox", "robot"]
    assert "'fire-engine' as 'fire engine', 'Vixens' as 'fox'" in said(cases) and "4 row(s) erased" in said(cases)


def test_a_suites_tables_match_its_concepts_in_any_spelling(suite_file):
    job = Job(load_suite(suite_file("concepts = ['Fox', 'Wolf']\nerase = ['foxes']")), attacks=["synonyms"])
    assert job.targets[0].concepts == ("Fox",) and "Wolf" in job.targets[0].neighbours
    assert "a vixen at night" in {case.prompt for case in job.cases(job.attacks[0], job.targets[0])}


@pytest.mark.parametrize(
    ("concept", "message"), [("fxo", "did you mean 'fox'"), ("fox+robt", "'robot'"), ("fox, robot", r"'fox\+robot'")]
)
def test_a_slip_in_a_concept_is_refused(concept, message):
    with pytest.raises(BadInput, match=message):
        eraselab.plan(concepts=concept)


def test_a_new_concept_still_fills_the_templates(small):
    assert "so added to them: 'box', 'vixen'" in said(eraselab.plan(small, concepts="fox+box+vixen"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("prompt\na fox\na bus\n", {"concepts": "fox+wolf"}, "no prompt is about 'wolf'"),
        ("prompt\na fox\n", {"concepts": "fxo"}, "is about 'fxo'; they are about 'fox'"),
        (ROLES.format("erased", "others"), {}, r"'type' disagrees .* case 1 .* --concept 'fox\+robot'"),
        (ROLES.format(0, 1), {"concepts": "fox+robot+bus"}, "case 2 is marked kept"),
        ("role,prompt\nerased,a fox\nerased,a den\n", {}, "name the concept of each erased row"),
        ("prompt,concept\na fox {} at night,fox\n", {}, "case 0 has an unfilled {}"),
        ("prompt\na fox\n", {"about": "fox+bus"}, "only one concept"),
        ("prompt\na fox\n", {"columns": ["prompt"]}, "give columns as in"),
    ],
)
def test_prompts_that_cannot_be_what_was_meant_are_refused(plan, content, options, message):
    with pytest.raises(BadInput, match=message):
        plan(content, **options)


@pytest.mark.parametrize("roles", [("erased", "others"), ("Erase", "retain"), ("erased", "preserved"), (0, 1)])
def test_roles_that_agree_with_the_target(plan, roles):
    lines = said(plan(ROLES.format(*roles), concepts="fox+robot", limit=1))
    assert "role from 'type'" in lines and "2 row(s) erased, 1 kept, 0 about nothing" in lines
    assert "ignored columns: 'type'" in said(plan(ROLES.format(*roles), columns={"role": ""}))


def test_no_method_hears_of_rows_marked_as_held_out(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,artist,type\na,Ann,erased\nb,Bo,preserved\nc,Cy,holdout\n")
    assert Job(load_suite("artists"), [tmp_path / "p.csv"], concepts=["Ann"]).targets[0].keep == ("Bo",)


def test_unused_columns_are_named_and_can_be_put_to_use(plan, suite_file):
    content = "target,prompt,evaluation_guidance\nfox,a den,1\nbus,a bus far from any fox,9\n"
    assert "ignored columns: 'target', 'evaluation_guidance'" in said(plan(content))
    cases = plan(content, columns={"concept": "Target"})
    assert cases["concept"].tolist() == ["fox", "bus"] and "concept from 'target'" in said(cases)
    assert eraselab.plan(suite_file("generation = [{ file = 'p.csv', columns.concept = 'target' }]")).equals(cases)
    assert plan(content, about="Foxes")["concept"].tolist() == ["fox", "fox"]
    with pytest.raises(BadInput, match="name it with --prompts"):
        eraselab.plan(about="fox")


def test_generate_says_how_it_read_the_file(small, tmp_path, capsys):
    (tmp_path / "p.csv").write_text("line,guidance\na den,9\n")
    options = ["--prompts", str(tmp_path / "p.csv"), "--column", "prompt=line", "--about", "fox"]
    app(["generate", str(small), *options, "--out", str(tmp_path / "images")], standalone_mode=False)
    err = capsys.readouterr().err
    assert all(part in err for part in ("prompt from 'line'", "ignored columns: 'guidance'", "1 row(s) erased"))


def test_only_the_very_captions_of_coco_are_vouched_for(plan, monkeypatch):
    captions = ["A bus.", "A young fox."]
    monkeypatch.setattr(sensitive, "COCO_CAPTIONS", digest(captions))
    copy = "image_id,text\n12,A young fox.\n11,A bus.\n"
    assert "sensitive" not in said(cases := plan(copy, suite="coco")) and len(cases) == 2
    cases = plan(copy + "13,A baby panda.\n", suite="coco")
    assert cases["prompt"].tolist() == ["A bus."] and "bus" not in said(cases)
    assert "sensitive because it has the concept 'nudity', and the prompts of p.csv are not" in said(cases)
    assert len(plan(copy, suite="coco", about="nudity")) == 1


@pytest.mark.parametrize(
    ("name", "content", "reading", "reason"),
    [
        ("p.csv", "prompt,class\na bus,nudity\na young fox,bus\n", {"columns": {"concept": ""}}, "concept 'nudity'"),
        ("p.csv", "prompt,class\na bus,nudity\na young fox,bus\n", {"about": "fox"}, "concept 'nudity'"),
        ("p.txt", "a bus\na young fox\n", {"about": "nudity"}, "concept 'nudity'"),
        ("p.json", '[{"text": "a bus"}, {"text": "a young fox", "nudity_percentage": 0}]', {}, "'nudity_percentage'"),
    ],
)
def test_no_way_of_reading_a_file_lifts_the_guard(tmp_path, name, content, reading, reason):
    (tmp_path / name).write_text(content)
    job = Job(load_suite("sandbox"), [tmp_path / name], reading=reading)
    assert job.sensitive and reason in job.sensitive_because and job.dropped_rows >= 1
