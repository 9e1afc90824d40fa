import base64

import jinja2
import matplotlib
import pytest

from marginal_abuse.reports import Cell, Finding, Table, new_figure, page, plot


def render(body, out, **context):
    source = (
        '{% extends "base.html" %}{% import "macros.html" as ui %}'
        "{% block title %}A page{% endblock %}{% block content %}" + body + "{% endblock %}"
    )
    page.render_page(page.page_environment().from_string(source), out, **context)
    return out


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (page.number, 0.81249, "0.812"),
        (page.number, -0.0001, "0.000"),
        (page.signed, 0.012, "+0.012"),
        (page.integer, 10753, "10,753"),
        (page.percent, 0.093, "9.3%"),
        (page.percent, 0, "0.0%"),
        (page.number, None, "–"),
        (page.percent, float("nan"), "–"),
    ],
)
def test_figures_are_formatted_and_undefined_ones_are_a_dash(show, value, expected):
    assert show(value) == expected


def test_a_misspelt_name_fails_and_leaves_no_page(tmp_path):
    with pytest.raises(jinja2.UndefinedError):
        render("{{ missing }}", tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


@plot
def dollars():
    figure = new_figure(2, 2)
    axes = figure.subplots()
    axes.plot([0, 1])
    axes.set(title=r"$\frac{$", xticks=[0], xticklabels=["$x^$ 走"])
    return figure


def test_dollar_signs_in_a_plot_are_not_read_as_math():
    assert base64.b64decode(dollars().partition(",")[2]).startswith(b"\x89PNG")


def test_a_plot_neither_changes_nor_follows_the_callers_style():
    usual = dollars()
    with matplotlib.rc_context({"font.size": 20, "lines.linewidth": 9, "text.parse_math": True}):
        before = matplotlib.rcParams.copy()
        assert dollars() == usual
        assert matplotlib.rcParams.copy() == before


def test_findings_and_every_part_of_a_table_are_escaped(tmp_path):
    tag = '"><i>'
    cells = [
        tag,
        Cell(tag, tag),
        Cell(tag, badge="bad"),
        Cell(tag, hidden=True),
        Cell(tag, link=tag),
    ]
    table = Table(tag, [tag] * 5, [cells], tag, highlight=-1)
    findings = [Finding("note", tag, tag)] * 2
    body = "{{ ui.findings(findings) }}{{ ui.show(table) }}"
    html = render(body, tmp_path / "page.html", table=table, findings=findings).read_text()
    assert "<i>" not in html
    assert html.count("&#34;&gt;&lt;i&gt;") == 18
    assert html.count('<tr class="highlight">') == 1


def test_values_are_escaped_and_only_the_pages_own_script_runs(open_page, tmp_path):
    markup = "<script>document.title = 'changed'</script>"
    body = "{{ ui.verdict(markup) }}{{ ui.card('Empty', nothing) }}" + markup
    tab = open_page(render(body, tmp_path / "page.html", markup=markup, nothing=None))
    assert tab.title() == "A page"
    assert tab.inner_text(".headline") == markup
    assert tab.inner_text(".card .value") == "–"
