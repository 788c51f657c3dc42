"""Search by image embedding, with the real encoders and photographs that are narrated wrongly on purpose."""

from dataclasses import replace

import pytest

from agent.config.loader import load_settings
from agent.errors import NarratorError
from agent.journal.reader import JournalFilter
from agent.media.frames import Frame
from agent.model.bundle import TEXT_GRAPH
from agent.model.image_encoder import HAND_VIEW
from agent.model.provisioning import ensure_graphs
from agent.search.answering import answer_question
from agent.search.image_matching import ImageMatcher
from agent.search.query_parser import parse_subject
from agent.search.searcher import JournalSearcher
from agent.search.text_embeddings import TextEmbeddings
from tests.support.media import load_photograph

KITCHEN = JournalFilter(camera="kitchen")
PHOTOGRAPH_STARTS = {"chelsea.png": 0, "coffee.png": 1000, "motorcycle_left.png": 2000, "rocket.jpg": 3000}


@pytest.fixture(scope="module")
def embeddings(narrator):
    encoder = narrator.encoder
    images = [encoder.resize_frame(Frame.from_rgb(load_photograph(name))) for name in PHOTOGRAPH_STARTS]
    return [views[HAND_VIEW] for views in encoder.encode_images(images)]


@pytest.fixture
def image_searcher(searcher, write_span, embeddings):
    for start, embedding in zip(PHOTOGRAPH_STARTS.values(), embeddings, strict=True):
        for second in range(start, start + 80, 20):
            write_span(second, second + 20, embedding, text="look around")
    return JournalSearcher(load_settings(), ensure_graphs(searcher.bundle, TEXT_GRAPH))


def find_starts(searcher, text):
    return [(moment.start, moment.matched_by) for moment in searcher.search(text, KITCHEN, 10)]


def test_search_finds_what_was_seen_but_not_narrated(image_searcher):
    expected = {"cat": 0, "coffee": 1000, "motorcycle": 2000, "rocket": 3000}
    assert {text: find_starts(image_searcher, text) for text in expected} == {
        text: [(start, "image")] for text, start in expected.items()
    }
    assert find_starts(image_searcher, "wash the dishes") == find_starts(image_searcher, "piano") == []


def test_image_raises_rank_of_matching_narration(image_searcher, write_span, embeddings):
    write_span(400, 420, embeddings[0], text="pet cat", confidence=0.1)
    write_span(500, 520, embeddings[3], text="pet cat", confidence=0.1)
    moments = image_searcher.search("cat", KITCHEN, 10)
    assert [(moment.start, moment.matched_by) for moment in moments] == [(0, "image"), (400, "both"), (500, "words")]


def test_ask_needs_the_verb_as_well_as_the_object(image_searcher):
    def is_affirmed(question):
        return answer_question(question, KITCHEN, load_settings(), image_searcher).answered

    assert is_affirmed("Did I see a rocket?")
    assert not any(map(is_affirmed, ["Did I wash the rocket?", "Did I sabotage the rocket?", "Did I eat?"]))


def test_image_confirms_no_direction_and_no_unchecked_word(image_searcher):
    bundle = image_searcher.bundle
    matcher = ImageMatcher(bundle, TextEmbeddings(bundle, load_settings().cache_dir))
    expected = dict.fromkeys(["use the stove", "take the milk", "the axolotl"], True)
    expected |= dict.fromkeys(["turn on the stove", "put the milk in the fridge", "cook the axolotl"], False)
    expected["did i store leftovers"] = False  # Only a scene has this verb.
    assert {text: matcher.create_query(parse_subject(text)).is_conclusive for text in expected} == expected


def test_paraphrase_finds_narration_without_embedding(image_searcher):
    assert image_searcher.search("chopping vegetables", JournalFilter(), 1)[0].text == "cut onion"


def test_search_without_text_graph_or_torch_uses_vocabulary(image_searcher, monkeypatch, caplog):
    def refuse_build(bundle, graph):
        raise NarratorError("Building text.onnx needs PyTorch.")

    bundle = image_searcher.bundle
    files = {name: record for name, record in bundle.manifest.files.items() if name != TEXT_GRAPH}
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"files": files}))
    monkeypatch.setattr("agent.search.searcher.load_or_build_bundle", lambda settings: bundle)
    monkeypatch.setattr("agent.search.searcher.ensure_graphs", refuse_build)
    monkeypatch.delattr("agent.search.image_matching.QueryEncoder")
    searcher = JournalSearcher.open(load_settings())
    assert find_starts(searcher, "coffee") == [(1000, "image")] and find_starts(searcher, "xenomorph") == []
    assert "needs PyTorch" in caplog.text
