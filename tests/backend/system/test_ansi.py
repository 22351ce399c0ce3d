import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_backend.api.pages.log_pane import read_update
from rpmsmith_backend.system.ansi import TerminalDecoder

CASES = {
    "\x1b[01m\x1b[Ka.c:\x1b[m\x1b[K b": [("a.c:", "bold"), (" b", "")],
    "\x1b[32ma\x1b(B\x1b[mb": [("a", "fg2"), ("b", "")],
    "\x1b[?25la\x1b[2J\x1bc\x1b)0b": [("ab", "")],
    "\x1b[38:5:196ma": [("a", "fg1")],
    "\x1b[1;48:2::0:0:255;4:3ma": [("a", "bold underline bg4")],
    "\x1b]8;;https://a.test\x07a\x1b]8;;\x07\x1b]8;;b\x1b\\c": [("ac", "")],
    "1%\r\x1b[31m50%\r100%\r\nb": [("100%\nb", "fg1")],
    "a\x1b[3": [("a", "")],
    "a\0b\x1b[" + "1" * 5000 + "m": [("a\\x00b", "")],
}


@pytest.mark.parametrize("text", CASES, ids=lambda text: ascii(text[:30]))
def test_colours_are_kept_and_other_controls_dropped(text):
    assert TerminalDecoder().decode_text(text) == CASES[text]


pieces = st.sampled_from([each.encode() for each in (*CASES, "\n", "é\n")]) | st.binary(max_size=5)


@given(st.lists(pieces, max_size=12).map(b"".join), st.lists(st.integers(0, 200), max_size=5))
def test_a_log_looks_the_same_however_it_is_polled(tmp_path, data, sizes):
    def list_characters(spans):
        return [(each, "" if each == "\n" else classes) for text, classes in spans for each in text]

    path, spans, offset, style = tmp_path / "log", [], 0, ""
    for size in (*sorted(sizes), len(data)):
        path.write_bytes(data[:size])
        _, lines, last_line, offset, style, _ = read_update(path, offset, style)
        spans += lines
    expected = TerminalDecoder().decode_text(data.decode(errors="replace"))
    assert list_characters(spans + last_line) == list_characters(expected)
    assert not {"\x1b", "\r"} & {each for each, _ in list_characters(expected)}
