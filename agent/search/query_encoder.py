"""The SigLIP embedding of one query, without the seconds and the 400 MB that loading the whole tokenizer takes."""

import json
import re
from itertools import islice, product
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from agent.model.bundle import TEXT_GRAPH, TEXT_TOKENIZER_FILE, Bundle
from agent.model.sessions import create_session
from agent.utils.arrays import FloatArray, l2_normalize
from agent.vocabulary.normalization import format_caption

_SPACE_SYMBOL = "\u2581"


class QueryEncoder:
    def __init__(self, bundle: Bundle) -> None:
        """`bundle` must have `TEXT_GRAPH`."""
        self._bundle = bundle
        self._session = create_session(bundle.directory / TEXT_GRAPH, threads=1, prepack=False)

    def encode_phrase(self, phrase: str) -> FloatArray:
        """Return `(visual_dim,)` for a phrase in the form of a narration."""
        caption = format_caption(phrase, self._bundle.manifest.template).lower()
        token_ids = _load_pruned_tokenizer(self._bundle.directory / TEXT_TOKENIZER_FILE, caption).encode(caption).ids
        return l2_normalize(self._session.run(None, {"tokens": np.array([token_ids])})[0][0])


def _load_pruned_tokenizer(path: Path, text: str) -> Tokenizer:
    """Load a tokenizer for `text` only. BPE needs just the tokens and merges that are substrings of it."""
    source = path.read_bytes()
    vocabulary_start, merges_start = source.find(b'"vocab":{'), source.rfind(b'"merges":[[')
    if min(vocabulary_start, merges_start) < 0 or not re.fullmatch(r"[a-z0-9 .,-]+", text):
        return Tokenizer.from_buffer(source)
    config = json.loads(source[:vocabulary_start] + b'"vocab":{}}}')
    symbols = text.replace(" ", _SPACE_SYMBOL)
    token = b"([%s]+)" % re.escape("".join(set(symbols)).encode())
    tokens = re.compile(rb'"%s":(\d+)' % token).findall(source, vocabulary_start, merges_start)
    encoded = symbols.encode()
    ids = {piece: int(token_id) for piece, token_id in tokens if piece in encoded}
    # Every merge joins two tokens into a third, so the scan can stop when all such pairs have been found.
    pairs = {(left, right) for left, right in product(ids, repeat=2) if left + right in ids}
    merges = (match.groups() for match in re.compile(rb'\["%s","%s"]' % (token, token)).finditer(source, merges_start))
    config["model"]["merges"] = [
        [left.decode(), right.decode()] for left, right in islice(filter(pairs.__contains__, merges), len(pairs))
    ]
    config["model"]["vocab"] = {added["content"]: added["id"] for added in config["added_tokens"]} | {
        piece.decode(): token_id for piece, token_id in ids.items()
    }
    return Tokenizer.from_str(json.dumps(config))
