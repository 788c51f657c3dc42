from dataclasses import replace

import pytest

from agent.config.loader import load_settings
from agent.errors import InvalidStateError, NotFoundError
from agent.journal.editing import correct_narration, read_narration
from agent.runtime.erasure import erase_span
from agent.utils.hub import ModelReference
from agent.vocabulary.store import TaughtExample, VocabularyStore
from tests.support.fakes import read_journal_events
from tests.support.journal import NOW, build_clip_events, open_writer, read_journal_bytes, run_forget
from tests.support.recordings import build_embedding, read_totals, write_import, write_run

IMAGE_MODEL = ModelReference("model", "revision")


def test_correction_changes_both_events_and_the_report(state_dir, clock):
    with open_writer(state_dir, "broker") as writer:
        start, open_start = write_run(writer, clock, ["cut", "cut", "stir"], is_finished=False)
        segment = correct_narration(state_dir, start.id, 'slice "Brot"', "baking")
        assert (segment.text, segment.scene, segment.corrected) == ('slice "Brot"', "baking", True)
        assert [event.text for _, event in writer.read_unsent(9)] == ['slice "Brot"'] * 2 + ["stir"]
        assert read_totals(state_dir) == {'slice "Brot"': 2, "stir": 1}
        assert read_totals(state_dir, "scene") == {"baking": 2, "kitchen": 1}
        assert read_narration(state_dir, start.id).embedding.shape == (768,)
        with pytest.raises(InvalidStateError):
            correct_narration(state_dir, open_start.id, "mix", "")
        with pytest.raises(NotFoundError):
            correct_narration(state_dir, "unknown", "mix", "")


def test_erasing_a_narration_takes_its_clips_and_its_own_activity(state_dir, writer, clock):
    texts = ["cut"] * 5 + ["secret"] * 3 + ["stir"] * 5
    starts = write_run(writer, clock, texts, [("cooking", 0, 13), ("secret_activity", 5, 9)])
    start = next(start for start in starts if getattr(start, "text", "") == "secret")
    clips = build_clip_events(len(texts))
    writer.write([replace(clip, text=text, time=start.time) for clip, text in zip(clips, texts, strict=True)])
    VocabularyStore(state_dir).save_examples(
        "taught", "cam", IMAGE_MODEL, [TaughtExample(NOW + 7, build_embedding("a"))]
    )
    assert erase_span(load_settings(), start.id) == (7, 0, 1, [])
    assert b"secret" not in read_journal_bytes(state_dir).lower()
    assert read_totals(state_dir) == pytest.approx({"cut": 5, "stir": 5, "(silence)": 3}, abs=0.5)
    assert read_totals(state_dir, "activity") == {"cooking": 13}
    assert len(writer.pop_erasures()) == 1
    with pytest.raises(NotFoundError):
        erase_span(load_settings(), start.id)


@pytest.mark.parametrize("erased_index", [0, 1])
def test_erasing_an_open_span_keeps_the_other(state_dir, writer, clock, erased_index):
    starts = write_run(writer, clock, ["cut"] * 3, [("cooking", 0, 3)], is_finished=False)
    erased, kept = starts[erased_index], starts[1 - erased_index]
    erase_span(load_settings(), erased.id)
    writer.write([])
    assert writer.is_erased(erased.id) and not writer.is_erased(kept.id)
    writer.write([start.to_end_event(3) for start in starts])
    assert [event["id"] for event in read_journal_events(state_dir)] == [kept.id] * 2


def test_forget_by_filming_time_erases_what_was_taught_during_the_import(state_dir, writer, clock):
    write_import(writer, clock, ["cut"] * 30)
    store = VocabularyStore(state_dir)
    store.save_examples("during", "cam", IMAGE_MODEL, [TaughtExample(NOW + 2, build_embedding("a"))])
    clock.advance(100)
    store.save_examples("later", "cam", IMAGE_MODEL, [TaughtExample(NOW + 50, build_embedding("b"))])
    assert run_forget("--until", "2026-06-01") == 0
    assert list(store.read_examples(IMAGE_MODEL)) == ["later"]


def test_forget_all_erases_the_camera_name_of_a_deleted_row(state_dir, writer, clock):
    (start,) = write_run(writer, clock, ["cut"], camera="secret-file")
    erase_span(load_settings(), start.id)
    assert run_forget("--all") == 0
    assert b"secret" not in read_journal_bytes(state_dir)
