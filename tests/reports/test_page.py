import base64

import jinja2
import pytest

from marginal_abuse.reports import page


def render(body, out, **context):
    source = (
        '{% extends "base.html" %}{% import "macros.html" as ui %}'
        "{% block title %}A page{% endblock %}{% block content %}" + body + "{% endblock %}"
    )
    page.render_page(page._environment().from_string(source), out, **context)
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


def test_dollar_signs_in_a_plot_are_not_read_as_math():
    figure = page.figure(2, 2)
    figure.subplots().set(title=r"$\frac{$", xticks=[0], xticklabels=["$x^$ 走"])
    assert base64.b64decode(page.embed(figure).partition(",")[2]).startswith(b"\x89PNG")


def test_values_are_escaped_and_only_the_pages_own_script_runs(open_page, tmp_path):
    markup = "<script>document.title = 'changed'</script>"
    body = "{{ ui.verdict(markup) }}{{ ui.card('Empty', nothing) }}" + markup
    tab = open_page(render(body, tmp_path / "page.html", markup=markup, nothing=None))
    assert tab.title() == "A page"
    assert tab.inner_text(".headline") == markup
    assert tab.inner_text(".card .value") == "–"
