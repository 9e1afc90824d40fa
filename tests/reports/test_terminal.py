import io

from marginal_abuse.reports.terminal import print_table, print_text


def test_numbers_align_right_and_none_is_a_dash(capsys):
    print_table("Title", ["name", "count", "share"], [["a", 12000, 0.5], ["bb", 7, None]])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Title"
    assert lines[3:5] == ["a      12,000   0.500", "bb          7       –"]


def test_markup_and_control_characters_are_shown_not_obeyed(capsys):
    text = "[/bold]:smile:\x1b[2J\n\u202e"
    print_table(text, [text], [[text]])
    print_text(text)
    assert capsys.readouterr().out.count(r"[/bold]:smile:\x1b[2J\n\u202e") == 4


def test_a_terminal_without_unicode_gets_escapes_and_plain_dashes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stream)
    print_table("Title", ["name", "share"], [["走", None]])
    printed = stream.buffer.getvalue()
    assert rb"\u8d70" in printed
    assert rb"\u2013" not in printed
