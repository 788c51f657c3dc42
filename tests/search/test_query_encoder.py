import numpy as np

from agent.model.bundle import TEXT_GRAPH
from agent.model.provisioning import ensure_graphs
from agent.model.text_encoder import TextEncoder
from agent.search.query_encoder import QueryEncoder


def test_pruned_tokenizer_gives_full_encoders_embedding(searcher):
    bundle = ensure_graphs(searcher.bundle, TEXT_GRAPH)
    encoder = TextEncoder(bundle, threads=1)
    for phrase in ("cut sausage", "unscrew 12 quizzical doohickeys", "eat crème brûlée"):
        expected = encoder.encode_narrations([phrase])[0, : bundle.manifest.visual_dim]
        np.testing.assert_allclose(QueryEncoder(bundle).encode_phrase(phrase), expected, atol=1e-5)
