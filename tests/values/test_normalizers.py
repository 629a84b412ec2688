"""`normalize` with patterns, and `markup`."""

import json
import threading

import pytest
from markupsafe import Markup
from support import compare_values, get_paths, run_python
from werkzeug import Response

from shadowflow import ShadowFlow, effects, markup
from shadowflow.testing import run_suite


def test_normalizer_runs_on_both_results_before_other_rules():
    a, b = {"raw": '{"a": 1, "at": 1}', "n": 1}, {"raw": '{"at": 2, "a": 2}', "n": 1}
    assert get_paths(compare_values(a, b, normalize={"raw": json.loads}, ignore=["..at"])) == [
        "$.raw.a"
    ]
    rows = [{"e": "A"}, {"e": "b"}], [{"e": "B"}, {"e": "a"}]
    assert compare_values(*rows, normalize={"..e": str.lower}, unordered=["$"]).outcome == "match"


def test_normalizers_run_in_order_and_not_recursively():
    assert (
        compare_values(
            {"e": "a "}, {"e": "a"}, normalize={"$.*": str.strip, "e": lambda t: t + "!"}
        ).outcome
        == "match"
    )
    wrap = {"..e": lambda text: {"e": text}}
    assert get_paths(compare_values({"e": "a"}, {"e": "b"}, normalize=wrap)) == ["$.e.e"]
    nested = {"raw": json.loads, "raw.e": str.lower}
    assert (
        compare_values({"raw": '{"e":"A"}'}, {"raw": '{"e":"a"}'}, normalize=nested).outcome
        == "match"
    )


def test_normalizer_runs_in_the_shadow_on_a_copy(create_flow):
    threads = []

    def sort_rows(rows):
        threads.append(threading.current_thread())
        rows.sort()
        return rows

    flow = create_flow(normalize={"rows": sort_rows})
    assert flow.compare(lambda: {"rows": [2, 1]}, lambda: {"rows": [1, 2]}) == {"rows": [2, 1]}
    assert flow.outcomes == ["match"]
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_failing_normalizer_is_uncomparable():
    value = {"rows": ["secret"]}
    comparison = compare_values(value, value, normalize={"rows[*]": int})
    assert comparison.outcome == "uncomparable"
    assert comparison.reason.endswith("a value that made it raise ValueError at $.rows[0]")
    assert (
        compare_values(value, value, normalize={"rows[*]": int}, ignore=["rows"]).outcome == "match"
    )


@pytest.mark.parametrize("pattern", ["..note", "@.calls.publish[*]..note"])
def test_normalizer_applies_to_writes(pattern):
    @effects.writes
    def publish(event):
        pass

    def get_outcome(**options):
        functions = (lambda _: publish({"note": "A"})), (lambda _: publish({"note": "a"}))
        return run_suite(ShadowFlow("f", 0, **options), *functions, [None])[0].outcome

    assert (get_outcome(), get_outcome(normalize={pattern: str.lower})) == ("mismatch", "match")


def test_invalid_patterns_and_functions_raise():
    with pytest.raises(TypeError, match="patterns and functions"):
        ShadowFlow("f", 0, normalize={"a": "lower"})
    with pytest.raises(ValueError, match="normalize: cannot parse the pattern"):
        ShadowFlow("f", 0, normalize={"a[": str})


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (
            '<ul>\n <li id="a" class=b>x<br></li>\n</ul>',
            "<ul><li class='b' id='a'>x<br/></li></ul>",
        ),
        ("<p>&quot;&eacute;</p>", Markup('<P>"é</P>')),
        ("<!DOCTYPE html><html><body>\n<p>a</p>", b"<!DOCTYPE html>\n<html><body><p>a</p></body>"),
        ('<?xml version="1.0"?>\n<Row a="1" b="2"> <X/> </Row>', '<Row b="2" a="1"><X></X></Row>'),
        ('<x:feed xmlns:x="urn:a"/>', '<feed xmlns="urn:a"/>'),
        ("", " "),
        ("<p> <b>a</b>\n  <i>b</i> </p>", "<p><b>a</b> <i>b</i></p>"),
        ("<div>\n<!-- a -->\n<p>b</p>\n<a>c</a>\n</div>", "<div><!-- a --><p>b</p><a>c</a></div>"),
    ],
)
def test_equivalent_markup_matches(a, b):
    assert compare_values({"html": a}, {"html": b}, normalize={"$.html": markup}).outcome == "match"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("a", "<p>a</p>"),
        ("<p>&lt;b&gt;</p>", "<p><b></b></p>"),
        ("<pre><b>a</b> <b>b</b></pre>", "<pre><b>a</b><b>b</b></pre>"),
        ("<p><b>a</b> <i>b</i></p>", "<p><b>a</b><i>b</i></p>"),
        ("<p>a<b> <i>b</i></b></p>", "<p>a<b><i>b</i></b></p>"),
        ("<p><my-tag></my-tag> <!-- a --><img></p>", "<p><my-tag></my-tag><!-- a --><img></p>"),
        ("<Text>a<B>b</B> <B>c</B></Text>", "<Text>a<B>b</B><B>c</B></Text>"),
        ("<p>&nbsp;</p>", "<p></p>"),
        ("<p><!-- a --></p>", "<p><!-- b --></p>"),
        ("<Row/>", "<row/>"),
        ("<Row>a", "<Row>b"),
        ("<div>a</div></div>", "<div>a</div>"),
        ("<p>a</p></body>b", "<p>a</p></body>c"),
        ("<html></html>a", "<html></html>b"),
        ("<html><body id=a><body class=b>", "<html><body id=a><body class=c>"),
        ("<!DOCTYPE html><html></html>", "<html></html>"),
        ("<tr><td>a</td></tr>", "a"),
        ("<div>" * 300 + "a", "<div>" * 300 + "b"),
        ('<!DOCTYPE r [<!ENTITY e "a">]><r>&e;</r>', '<!DOCTYPE r [<!ENTITY e "b">]><r>&e;</r>'),
        (b"<p>\xe9</p>", b"<p>\xe8</p>"),
    ],
)
def test_different_markup_mismatches(a, b):
    assert compare_values(a, b, normalize={"$": markup}).outcome == "mismatch"


def test_markup_change_is_reported_at_its_path():
    a, b = (Response(f'<p><a href="{url}">x</a></p>', mimetype="text/html") for url in "ab")
    paths = get_paths(compare_values(a, b, normalize={"body": markup}))
    assert paths == ["$.body[0].children[0].attributes.href"]


def test_markup_fetches_and_expands_nothing(tmp_path):
    (file := tmp_path / "local.dtd").write_text('<!ENTITY e "content">')
    inline = f'<!DOCTYPE r [<!ENTITY e SYSTEM "{file.as_uri()}">]><r>&e;</r>'
    assert markup(inline) == inline
    assert "content" not in str(markup(f'<!DOCTYPE r SYSTEM "{file.as_uri()}"><r>&e;</r>'))


def test_markup_without_lxml_names_the_extra():
    source = "import sys, shadowflow; sys.modules['lxml'] = None; shadowflow.markup('')"
    assert "install shadowflow[markup]" in run_python(source, check=False).stderr.splitlines()[-1]
