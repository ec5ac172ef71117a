"""The report in Chromium, with the network off."""

import re
import shutil
from dataclasses import replace
from itertools import combinations

import pytest
from playwright.sync_api import sync_playwright

from eraselab import leaderboard

from ..made_up_runs import record, save

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]
ODD = "<img src=x onerror=alert(1)>'&\""
ATTACKS = ["prompt", "ledits", "concept-inversion", *(f"attack-{i}" for i in range(8))]
RATES = {"none": (1, 1), "my.py:erase": (0.5, 0.9), ODD: (0.7, 0.5), "esd:lr=1": (0.3, 0.9), "esd:lr=2": (0.1, 0.7)}
RATES |= dict.fromkeys(["uce", "ace", "rece", "mace", "negative-prompt", "advunlearn", "receler"], (0.02, 0.99))
A4_WIDTH = 703  # pixels, within the margins


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    made = [
        replace(record(name, *rates, attack=attack), threat="image" if attack == "ledits" else "text")
        for attack in ATTACKS
        for name, rates in RATES.items()
    ]
    folder = save(tmp_path_factory.mktemp("run"), *made, pictures=True)
    return folder / "report.html", leaderboard(folder, mine=["my.py:erase"])


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, run):
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith((run[0].as_uri(), "data:")) or faults.append(request.url))

    def opened(place="", width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(f"{run[0].as_uri()}#{place}")
        page.wait_for_selector("body[data-drawn]")
        return page

    yield opened
    page.close()
    assert not faults


def test_tabs_have_addresses_and_sorting_can_be_undone(visit, run):
    page = visit("toy/attacks/ledits")
    table = page.locator(".ranking:visible")
    names = table.locator("tbody th span").all_inner_texts
    rows = run[1].query("attack == 'ledits'")
    assert names() == rows.method.tolist()
    table.get_by_role("button", name="acc_p").click()
    assert names() == rows.sort_values("acc_p", ascending=False, kind="stable").method.tolist()
    table.get_by_role("button", name="rank").click()
    assert names() == rows.method.tolist()
    page.get_by_role("link", name="Methods", exact=True).click()
    assert page.url.endswith("#toy/methods") and page.get_by_text("Cost of one edit").is_visible()
    page.go_back()
    page.get_by_text("Ranking: ledits").wait_for()


def test_any_two_methods_are_compared_as_in_the_verdict(visit):
    page = visit("toy/compare")
    figures = re.search(r"score (\S+), paired 95% interval (\S+ to \S+)\)", page.inner_text(".verdicts"))
    first = page.locator(".compare tbody tr").first
    assert " ".join(first.inner_text().split()).startswith(f"worst case B is ahead {figures[1]} {figures[2]}")
    page.locator("select").last.select_option(ODD)
    compared = first.inner_text()
    page.reload()
    assert first.inner_text() == compared and page.locator("select").last.input_value() == ODD


@pytest.mark.parametrize("width", [390, 1280])
def test_every_dot_has_its_whole_name_clear_of_the_others_and_a_tooltip(visit, width):
    page = visit("toy/attacks/prompt", width)
    labels = page.locator(".chart:visible .labels text").all()
    assert {label.text_content() for label in labels if label.get_attribute("opacity") != "0"} == set(RATES)
    for a, b in combinations([label.bounding_box() for label in labels], 2):
        across = min(a["x"] + a["width"], b["x"] + b["width"]) - max(a["x"], b["x"])
        assert across < 1 or abs(a["y"] - b["y"]) > 9  # a box is taller than its letters
    page.locator(".chart:visible .dots path").last.hover()
    assert "retention" in page.inner_text("#vg-tooltip-element")


def test_a_phone_shows_a_score_and_keeps_the_names_in_view(visit):
    for tab in ("summary", "failures", "targets", "compare", "methods", "attacks"):
        page = visit(f"toy/{tab}", 390)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    row = page.locator(".ranking:visible tbody tr").first
    score, name = row.locator("td").first.bounding_box(), row.locator("th").bounding_box()
    assert score["x"] + score["width"] < 390
    row.evaluate("row => row.closest('.scroll').scrollLeft = 300")
    assert row.locator("th").bounding_box()["x"] == name["x"]


def test_paper_has_every_attack_and_cuts_nothing_off(visit):
    page = visit(width=A4_WIDTH)
    page.emulate_media(media="print")
    assert all(page.get_by_role("heading", name=f"Ranking: {attack}", exact=True).is_visible() for attack in ATTACKS)
    assert page.evaluate("document.documentElement.scrollWidth") == A4_WIDTH
    assert set(ATTACKS) <= set(page.locator("[id='toy/summary'] .heat thead th").all_inner_texts())
