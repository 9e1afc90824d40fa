import matplotlib
import polars as pl

from marginal_abuse.audit import audit, report
from marginal_abuse.data import Annotations, simulate
from marginal_abuse.data.annotations import ReadReport

MARKUP = "</td><img src=x onerror=alert(1)><script>alert(1)</script>"


def column(tab, table, position):
    cells = tab.locator(f"#{table} tbody tr:not([hidden]) td:nth-child({position})")
    return cells.evaluate_all("cells => cells.map(cell => cell.firstChild.textContent.trim())")


def test_a_page_of_670_raters_leads_with_the_answer_sorts_and_filters(open_page, tmp_path):
    votes = simulate(n_items=12000, n_raters=670, n_spammers=20, skew=0.8).annotations
    result = audit(votes, methods=["majority", "dawid_skene"])
    flagged = result.summary["flagged_raters"]
    result.write(tmp_path, "crowd")
    tab = open_page(tmp_path / "report.html")

    assert tab.inner_text(".headline").startswith(f"{len(flagged)} of 670 raters are flagged")
    cards = tab.locator(".cards").bounding_box()
    assert cards["y"] + cards["height"] < 800
    assert tab.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 4
    assert tab.locator("#rater-table").locator("..").bounding_box()["height"] < 800
    assert set(column(tab, "rater-table", 1)[: len(flagged)]) == set(flagged)

    volumes = sorted(votes.votes_per_rater())
    for expected in (volumes, volumes[::-1]):
        tab.click("#rater-table th:nth-child(4) button")
        assert [int(n.replace(",", "")) for n in column(tab, "rater-table", 4)] == expected
    tab.fill("[data-filter=rater-table]", "FLAGGED")
    assert set(column(tab, "rater-table", 1)) == set(flagged)
    assert tab.inner_text("[data-filter=rater-table] + output") == f"{len(flagged)} of 670 rows"

    tab.set_viewport_size({"width": 375, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") == 375


def test_texts_stay_hidden_and_markup_stays_text(open_page, tmp_path):
    votes = simulate(n_items=20, n_raters=5).annotations
    items = votes.items.with_columns(text=pl.lit("abusive " + MARKUP))
    items = items.with_columns(item=pl.format("abusive id {}", "item"))
    votes = Annotations.build(
        items,
        [MARKUP + rater for rater in votes.raters],
        [MARKUP, "$x^$"],
        votes.item_index,
        votes.rater_index,
        votes.label_index,
        report=ReadReport(dropped={MARKUP: 1}, mapping={MARKUP: MARKUP}),
    )
    result = audit(votes, ["majority"])
    [trial] = result.results[0].summary.aggregators
    trial.alarms.append({"kind": "overturned", "message": "abusive id 1"})
    result.write(tmp_path, MARKUP)
    tab = open_page(tmp_path / "report.html")

    assert tab.locator("script").count() == 1
    assert tab.locator("img[onerror]").count() == 0
    assert sorted(column(tab, "rater-table", 1)) == list(votes.raters)
    assert "abusive " not in tab.inner_text("main")
    tab.locator("#item-table tbody tr:first-child summary").last.click()
    assert tab.inner_text("#item-table").count("abusive " + MARKUP) == 1


def test_the_page_says_what_it_leaves_to_the_csv_files(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PAGE_RATERS", 3)
    votes = simulate(n_items=300, n_raters=8).annotations
    result = audit(votes.with_items(votes.items.with_columns(text=pl.lit("x" * 9000))), methods=())
    result.write(tmp_path, "crowd")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<code>raters.csv</code> has all 8" in html
    assert "<code>items.csv</code> ranks all 300" in html
    assert "the rest is in items.csv" in html


def test_writing_the_page_leaves_the_callers_matplotlib_as_it_was(tmp_path):
    with matplotlib.rc_context({"text.parse_math": True, "axes.grid": False}):
        before = matplotlib.rcParams.copy()
        audit("simulated:n_items=50,n_raters=5", methods=(), out=tmp_path)
        assert matplotlib.rcParams.copy() == before


def test_the_page_of_several_questions_lists_who_stands_out(tmp_path):
    data = "simulated:questions=3,n_items=400,n_raters=8,n_spammers=1"
    [spammer] = audit(data, methods=(), out=tmp_path).summary["flagged_raters"]
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    first_row = html.partition('id="leaning-table"')[2].partition("<tbody>")[2].split("</tr>")[0]
    assert spammer in first_row
