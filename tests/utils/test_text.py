import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.text import escape_control_characters


@given(st.text(st.sampled_from("aé猫\n\r\t\x00\x07\x1b\x7f\x9b\udc80")))
def test_escape_control_characters_leaves_only_text_and_line_feeds(text):
    escaped = escape_control_characters(text)
    assert {unicodedata.category(x) for x in escaped if x != "\n"}.isdisjoint({"Cc", "Cs"})
    assert (escaped == text) == all(x.isalpha() or x == "\n" for x in text)


def test_logs_and_errors_show_escape_codes_as_text(capsys):
    logger.info("Cannot read %s.", "\x1b[2J猫.jpg")
    assert capsys.readouterr().out == "Cannot read \\x1b[2J猫.jpg.\n"
    assert str(UserError("\x1b]0;title\x07")) == "\\x1b]0;title\\x07"
