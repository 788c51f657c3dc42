import pytest

from agent.config.loader import load_settings
from agent.errors import NarratorError

STOVE = '[activities.stove]\nmatch = ["fry egg"]\n'


def load_text(tmp_path, text):
    (path := tmp_path / "narrator.toml").write_text(text)
    return load_settings(path)


def test_environment_overrides_an_activity_table(tmp_path, monkeypatch):
    monkeypatch.setenv("NARRATOR_ACTIVITIES__STOVE__EXCLUDE", " Clean  stove")
    stove = load_text(tmp_path, STOVE + 'label = "Am Herd"').activities["stove"]
    assert (stove.label, stove.match, stove.exclude) == ("Am Herd", ("fry egg",), ("clean stove",))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("[activities.stove]", "activities.stove.match"),
        ('[activities.stove]\nmatches = ["a"]', "activities.stove.matches"),
        ("[activities.stove]\nmatch = []", "activities.stove.match"),
        ('[activities.stove]\nmatch = ["a", " "]', "activities.stove.match"),
        ("[activities.stove]\nmatch = true", "activities.stove.match"),
        (STOVE + "min_seconds = -1", "activities.stove.min_seconds"),
        (STOVE + "min_confidence = 50", "activities.stove.min_confidence"),
        (STOVE + 'exclude = ["Fry egg"]', "activities.stove"),
        ('[activities."a/#"]\nmatch = ["a"]', "activities.a/#"),
        ('[activities]\nmatch = ["a"]', "activities.match"),
        ('[[activities]]\nmatch = ["a"]', "activities"),
    ],
)
def test_bad_activity_table_gives_one_line_that_names_the_key(tmp_path, text, key):
    with pytest.raises(NarratorError, match=rf"\A\w+ setting '?{key}['.:].*\Z"):
        load_text(tmp_path, text)
