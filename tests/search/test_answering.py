import json
import re

import pytest

from agent import pipeline
from agent.cli.main import main
from agent.config.loader import load_settings
from agent.journal.reader import JournalFilter
from agent.search.answering import answer_question
from tests.support.chat_server import ChatServer, make_completion
from tests.support.fakes import FakeFile
from tests.support.journal_data import get_time, write_narrations


def ask(searcher, question, **filters):
    return answer_question(question, JournalFilter(**filters), load_settings(), searcher)


async def test_ask_reports_source_time_of_file(fake_narrator, capsys):
    await pipeline.run(load_settings(), [FakeFile(["sand wood"] * 70 + ["drill hole"] * 12 + ["sweep floor"])])
    for question in ("When did I drill?", "What did I do after drilling?"):
        with pytest.raises(SystemExit, match="0"):
            main(["ask", question, "--camera", "film"])
    when, after = map(json.loads, capsys.readouterr().out.splitlines())
    assert "film at 0:01:10" in when["answer"] and when["answered"]
    assert [segment["text"] for segment in after["moments"]] == ["drill hole", "sweep floor"]


@pytest.mark.parametrize(
    ("question", "certainty", "expected_text"),
    [
        ("How long did I use the drill?", "likely", "2 times, for 2 min"),
        ("What did I do before I fed the dog?", "likely", "pouring coffee"),
        ("What did I do first?", "likely", "pouring coffee"),
        ("When did I work on my bike?", "likely", "0:09:10"),
        ("Did I feed the cat?", "no_evidence", "nearest it has is feeding dog"),
        ("Did I feed the dog?", "likely", "feeding dog"),
        ("How many minutes did I spend cooking?", "likely", "once, for 2 min"),
        ("Did I use the saw?", "no_evidence", "No, not as far as the log shows."),
        ("What colour was the drill?", "cannot_tell", "does not record that"),
        ("What is the capital of France?", "no_evidence", "no answer"),
        ("What did I do yesterday?", "cannot_tell", "Nothing was narrated"),
        ("Did I wash my hands before cutting the onion?", "likely", "Yes. Before cutting onion"),
        ("Did I wash my hands after cutting the onion?", "no_evidence", "no match just after"),
        ("Did I forget to feed the dog?", "cannot_tell", "has you feeding dog"),
        ("Did I put the drill down?", "possibly", "Possibly."),
        ("Did I wash the bike?", "no_evidence", "No, "),
    ],
)
def test_exact_answers_and_refusals_use_no_model(searcher, monkeypatch, question, certainty, expected_text):
    monkeypatch.delattr("agent.search.answering.create_generator")
    response = answer_question(question, JournalFilter(), load_settings(), searcher)
    assert response.certainty == certainty and expected_text in response.answer
    assert response.answered == (certainty == "likely")


def test_ask_rejects_opposite_action_and_similar_word(searcher, state_dir):
    write_narrations(state_dir, [("turn on stove", "cooking", 15), ("turn on tap", "cooking", 15)], offset_seconds=900)
    expected = {"Did I turn on the stove?": "likely", "Did I turn the stove off?": "cannot_tell"}
    expected["When did I use the tape?"] = "no_evidence"
    assert {question: ask(searcher, question).certainty for question in expected} == expected


@pytest.mark.parametrize(
    ("question", "is_state"),
    [("Did I turn off the oven?", False), ("Is the oven off?", True), ("Is the fridge closed?", True)],
)
def test_correction_confirms_final_action_but_never_state(searcher, write_span, question, is_state):
    for index, text in enumerate(["turn off oven", "close fridge"]):
        write_span(100 * index, 100 * index + 60, text=text, confidence=0.9)
    response = ask(searcher, question)
    assert response.certainty == "cannot_tell" and "on from off" in response.answer and response.moments
    for index, text in enumerate(["turn off oven", "close fridge"], 2):
        write_span(100 * index, 100 * index + 1, text=text, confidence=0.1, corrected=True)
    assert ask(searcher, question).answered != is_state


@pytest.mark.parametrize("question", ["Did I leave the stove on?", "Did I leave the stove on after cutting the onion?"])
def test_ask_never_denies_state(searcher, question):
    assert ask(searcher, question).certainty == "cannot_tell"


@pytest.mark.parametrize(
    ("question", "expected_text"),
    [
        ("Did I use the drill three times?", "2 times, for 2 min"),
        ("Did I drill for more than an hour?", "2 times, for 2 min"),
        ("Did I drill all the holes?", "only estimates"),
        ("Did my son feed the dog?", "who did something. The log has you feeding dog"),
        ("Is she feeding the dog?", "Nothing was narrated"),
    ],
)
def test_ask_does_not_confirm_quantity_person_or_present(searcher, question, expected_text):
    response = ask(searcher, question)
    assert response.certainty == "cannot_tell" and expected_text in response.answer


def test_general_narration_confirms_nothing_finer(searcher, write_span):
    write_span(0, 300, text="prepare food", scene="making pizza", confidence=0.9)
    write_span(400, 700, text="use fridge", scene="storing leftovers", confidence=0.9)
    write_span(800, 900, text="prepare vegetables", confidence=0.9)
    for question in ("Did I make pizza?", "Did I store leftovers?", "Did I cook the vegetables?"):
        assert not ask(searcher, question, camera="kitchen").answered
    assert ask(searcher, "Did I use the fridge?").answer == "Yes. The log has you using fridge."
    assert ask(searcher, "Did I make food?").answered


def test_brief_activity_needs_confident_narration(searcher, write_span):
    for start in range(0, 500, 100):
        write_span(start, start + 20, text="eat meal", confidence=0.6)
        write_span(start, start + 20, activity="eating", label="Eating", confidence=0.6)
    write_span(500, 900, activity="cooking", label="Cooking")
    write_span(920, 940, text="wash dishes", confidence=0.6)
    assert {ask(searcher, text).certainty for text in ("Did I eat?", "Did I wash dishes?")} == {"possibly"}
    write_span(900, 910, text="eat meal", confidence=0.85)
    assert ask(searcher, "Did I eat?").certainty == "likely"


@pytest.mark.parametrize(
    ("seconds", "confidence", "certainty"), [(3, 0.19, "no_evidence"), (6, 0.45, "possibly"), (30, 0.7, "likely")]
)
def test_certainty_follows_duration_and_confidence(searcher, write_span, seconds, confidence, certainty):
    write_span(0, seconds, text="eat bread", confidence=confidence)
    response = ask(searcher, "Did I eat?")
    assert response.certainty == certainty and response.confidence == response.moments[0].confidence


def test_scene_does_not_confirm_activity_that_was_not_sustained(searcher, write_span):
    write_span(0, 60, text="cut food", scene="eating at the table", confidence=0.5)
    write_span(0, 5, activity="eating", label="Eating", confidence=0.5)
    write_span(5, 300, activity="cooking", label="Cooking")
    assert ask(searcher, "Did I eat?").certainty == "no_evidence"


def test_ask_confirms_closing_only_if_narrated(searcher, write_span):
    write_span(0, 30, text="use fridge")
    assert ask(searcher, "Did I close the fridge?").certainty == "cannot_tell"
    write_span(30, 36, text="close fridge")
    assert ask(searcher, "Did I close the fridge?").answered


def test_ask_requires_whole_action(searcher, write_span):
    for index, text in enumerate(["put trash in bin", "wash dishes", "lie on bed"]):
        write_span(100 * index, 100 * index + 60, text=text)
    for question in ("Did I take out the trash?", "Did she do laundry?", "Did I make the bed?"):
        assert ask(searcher, question).certainty == "no_evidence"


def test_duration_equals_cited_moments_and_prefers_activity(searcher, write_span):
    write_span(0, 30, text="wash dishes")
    write_span(45, 64, text="rinse plate", scene="washing dishes")
    response = ask(searcher, "How long did she wash dishes?")
    assert "once, for 64 s" in response.answer and [moment.duration for moment in response.moments] == [64]
    write_span(2, 70, activity="washing_dishes", label="Washing dishes")
    response = ask(searcher, "How long did she wash dishes?")
    assert "once, for 68 s" in response.answer and [moment.duration for moment in response.moments] == [68]


def test_ask_names_dish_and_not_crockery(searcher, write_span):
    write_span(0, 90, text="wash dishes", scene="washing dishes")
    write_span(90, 150, text="spread sauce", scene="making pizza")
    write_span(150, 160, text="cut lettuce", scene="making salad")
    assert ask(searcher, "What dish did I make?").answer == "It looks like you made pizza."


def test_brief_scene_only_suggests_dish(searcher, write_span):
    write_span(0, 3, text="cut lettuce", scene="making salad")
    assert ask(searcher, "What dish did I make?").answer == "Possibly salad."


def test_summary_accounts_for_all_time(searcher, write_span):
    answer = ask(searcher, "Summarize my day").answer
    assert "Of 12 min recorded" in answer and sum(map(int, re.findall(r"(\d+)%", answer))) == 100
    write_span(0, 80, text="prepare food")
    write_span(0, 60, activity="cooking", label="Cooking")
    write_span(60, 80, activity="eating", label="Eating")
    write_span(0, 30, activity="stove", label="Using the stove")
    assert "75% was cooking; 25% was eating." in ask(searcher, "Summarize my day", camera="kitchen").answer


def test_ask_summarizes_range_of_clock_times(searcher):
    start, end = (get_time(seconds).astimezone() for seconds in (0, 60))
    response = ask(searcher, f"What did she do between {start:%H:%M} and {end:%H:%M} on {start:%B %d, %Y}?")
    assert "Of 60 s recorded" in response.answer
    assert [moment.text for moment in response.moments] == ["pour coffee into mug", "feed dog", "drill hole"]


def test_ask_falls_back_to_template_when_endpoint_fails(searcher, caplog):
    with ChatServer((401, {})) as server:
        endpoint_settings = load_settings(upgrade={"endpoint": server.url, "language_model": "any"})
        response = answer_question("What did I cut?", JournalFilter(), endpoint_settings, searcher)
    assert response.answered and "cutting onion" in response.answer and "without the language model" in caplog.text


@pytest.mark.parametrize(
    ("completion_text", "is_accepted"), [(" cut the onion. And a leek.", True), (" cut a red onion.", False)]
)
def test_local_answer_may_use_only_journal_words(searcher, monkeypatch, completion_text, is_accepted):
    class FakeGenerator:
        def complete(self, prompt, max_tokens, prefill):
            return prefill + completion_text

    monkeypatch.setattr("agent.search.answering.create_generator", lambda *_: FakeGenerator())
    response = answer_question("What did I cut?", JournalFilter(), load_settings(), searcher)
    assert response.answer == ("You cut the onion." if is_accepted else "The log has you cutting onion, while cooking.")
    assert [segment.start for segment in response.moments] == [610]


def test_real_local_model_answers_open_question(searcher):
    response = answer_question("What did I use to drive the screw?", JournalFilter(), load_settings(), searcher)
    assert "drill" in response.answer and [segment.start for segment in response.moments] == [100]


def test_endpoint_receives_no_file_name(searcher, write_span):
    origin = {"file": "/videos/private.mp4", "file_offset": 5.0, "recorded_at": "2025-06-15T12:00:00.000Z"}
    write_span(0, 30, text="paint fence", **origin)
    with ChatServer(make_completion("In June.")) as server:
        endpoint_settings = load_settings(upgrade={"endpoint": server.url, "language_model": "any"})
        answer_question("When did I paint?", JournalFilter(), endpoint_settings, searcher)
    prompt = server.requests[0]["messages"][0]["content"]
    assert "paint fence" in prompt and "private" not in prompt


def test_endpoint_answer_may_not_invent_clock_time(searcher):
    replies = ["You built \x1bshelves.", "You sanded at 23:59:58.", "UNKNOWN."]
    with ChatServer(*map(make_completion, replies)) as server:
        endpoint_settings = load_settings(upgrade={"endpoint": server.url, "language_model": "any"})
        accepted, hallucinated, unknown = (
            answer_question("What was I mostly doing?", JournalFilter(), endpoint_settings, searcher) for _ in replies
        )
        for question in ("Where is Peru?", "Did I feed the cat?"):
            assert not answer_question(question, JournalFilter(), endpoint_settings, searcher).answered
    assert len(server.requests) == 3 and "sand wood" in server.requests[0]["messages"][0]["content"]
    assert accepted.answer == "You built  shelves." and "sand wood" in [segment.text for segment in accepted.moments]
    assert "74% was building shelves" in hallucinated.answer
    assert (unknown.answered, unknown.moments) == (False, [])
