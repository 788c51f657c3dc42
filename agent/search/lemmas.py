"""Lemmatization by simplemma, and stemming by Snowball.

Loading and running the two takes 0.3 s of a search, so lemmas.json holds their results for the words that most
searches need. It is only a cache, which `python -m agent.search.lemma_table` rewrites.
"""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import TypedDict

TABLE_PATH = Path(__file__).with_suffix(".json")


class LemmaTable(TypedDict):
    lemmas: dict[str, str]
    stems: dict[str, str]
    """By lemma."""


@lru_cache(maxsize=16_384)
def lemmatize_word(word: str) -> str:
    """Return the dictionary form: "took" gives "take", and "knives" gives "knife"."""
    return load_table()["lemmas"].get(word) or compute_lemma(word)


def stem_lemma(lemma: str) -> str:
    return load_table()["stems"].get(lemma) or compute_stem(lemma)


def compute_lemma(word: str) -> str:
    import simplemma

    return simplemma.lemmatize(word, lang="en", low_memory=True).lower()


def compute_stem(lemma: str) -> str:
    import snowballstemmer

    return str(snowballstemmer.stemmer("english").stemWord(lemma))  # A stemmer is not thread-safe, so none is shared.


@cache
def load_table() -> LemmaTable:
    table: LemmaTable = json.loads(TABLE_PATH.read_bytes())
    return table
