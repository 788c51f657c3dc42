import numpy as np

from agent.journal.editing import read_narration
from agent.journal.embeddings import StoredEmbedding
from agent.journal.reader import JournalReader
from agent.journal.schema import open_journal
from agent.utils.arrays import l2_normalize
from tests.support.fakes import read_journal_events
from tests.support.journal import NOW, open_writer, read_journal_bytes, run_forget
from tests.support.recordings import MODEL, build_embedding, build_filter, write_run


def test_projection_gives_the_cosines_within_the_filter(state_dir, writer, clock, monkeypatch):
    monkeypatch.setattr("agent.journal.reader._SEQS_PER_EMBEDDING_BATCH", 4)
    write_run(writer, clock, list("abcdefgh"))
    write_run(writer, clock, list("xyz"), camera="desk")
    queries = l2_normalize(np.stack([build_embedding("c"), build_embedding("y")]))
    with open_journal(state_dir) as db:
        reader = JournalReader(db, build_filter(since=NOW + 2, camera="cam"))
        seqs, cosines = reader.project_embeddings(MODEL, queries)
        assert [segment.text for segment in reader.get_segments(seqs)] == list("cdefgh")
        expected = l2_normalize(np.stack([build_embedding(text) for text in "cdefgh"])) @ queries.T
        np.testing.assert_allclose(cosines, expected, atol=2e-3)
        assert len(reader.project_embeddings("another model", queries)[0]) == 0
        assert list(reader.get_embeddings(MODEL, seqs)) == seqs.tolist()
        assert reader.get_embeddings("another model", seqs) == {}


def test_embedding_survives_a_crash_and_is_in_no_event(state_dir, clock):
    with open_writer(state_dir) as writer:
        (start,) = write_run(writer, clock, ["cut"] * 2, is_finished=False)
    with open_writer(state_dir):
        stored = read_narration(state_dir, start.id)
    assert stored.segment.seq and stored.embedding_model == MODEL
    np.testing.assert_allclose(stored.embedding, build_embedding("cut"), atol=0.02)
    assert all(len(str(event)) < 300 for event in read_journal_events(state_dir))


def test_setting_disables_embeddings(state_dir, clock):
    with open_writer(state_dir, image_embeddings=False) as writer:
        write_run(writer, clock, ["cut", "stir"], is_finished=False)
    with open_journal(state_dir) as db:
        assert not JournalReader(db, build_filter()).has_embeddings()


def test_forget_leaves_no_fragment_of_an_embedding(state_dir, writer, clock):
    texts = [f"step {index}" for index in range(200)]
    write_run(writer, clock, texts, is_finished=False)

    def find_stored_indices():
        data = read_journal_bytes(state_dir)
        vectors = [StoredEmbedding.quantize(MODEL, build_embedding(text)).vector for text in texts]
        return [index for index, vector in enumerate(vectors) if vector[:12] in data or vector[-12:] in data]

    assert find_stored_indices() == list(range(200))
    assert run_forget("--since", "123s") == 0
    assert find_stored_indices() == list(range(77))
    assert run_forget("--embeddings", "--all") == 1
    assert run_forget("--embeddings") == 0
    assert find_stored_indices() == [] and len(read_journal_events(state_dir)) == 2 * 77


def test_age_limit_removes_embeddings_from_the_files(state_dir, clock):
    texts = [f"step {index}" for index in range(60)]
    vectors = [StoredEmbedding.quantize(MODEL, build_embedding(text)).vector for text in [*texts, "recent"]]
    with open_writer(state_dir, max_days=0.002) as writer:
        write_run(writer, clock, texts)
        clock.advance(200)
        write_run(writer, clock, ["recent"])
        data = read_journal_bytes(state_dir)
    assert [vector[:12] in data for vector in vectors] == [False] * 60 + [True]
