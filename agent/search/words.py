"""Tokens, stems and the word classes of English queries."""

import re
from functools import lru_cache

from agent.search.lemmas import lemmatize_word, stem_lemma


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRONOUNS = _split_words("i you he she we they wearer person")
ARTICLES = _split_words("a an the my your his her our their any some")
PREPOSITIONS = _split_words("at from in into of on onto to with")
STOP_WORDS = (
    PRONOUNS
    | ARTICLES
    | PREPOSITIONS
    | _split_words(
        """
        about activities activity actually after afterwards again all already am and anyone anything are as be been
        before being between but by can could d day describe did didn does doing done during earlier ever find first
        footage for generally goal had happen happened happening has hasn have haven him how if is it its just kind
        last latest log long m main mainly many me moment moments most mostly much myself next now objective often or
        overall overview please point primarily primary purpose really recap recently recording remember right s show
        so someone something spend spent still summarise summarize summary t tell that them then there these things
        this those time times ve video was wasn were what when where whether which while who whole why will would yet
        """
    )
)
"""Function words and question words, which name no visible action or object."""
GENERIC_VERBS = _split_words("do go handle operate use work")
"""Any narration of the object implies these."""
HANDLING_WORDS = _split_words(
    """
    add apart around back close down get give grab have hold leave left move off on open pick place pull put
    see shut take touch transfer up
    """
)
"""Verbs and particles that a camera seldom tells apart. A narration without them is an inconclusive match."""

# Synonyms whose sentence embeddings are not similar enough. Each word stands for the first of its group.
SYNONYM_GROUPS = (
    "cut chop slice dice",
    "wash rinse",
    "stir mix whisk",
    "take pick grab get",
    "put place add transfer",
    "close shut",
    "turn switch",
    "tap faucet",
    "stove hob cooktop",
    "cup mug",
    "trash garbage rubbish",
    "medicine medication meds pill",
    "phone smartphone cellphone",
)


def tokenize(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


@lru_cache(maxsize=16_384)
def stem_word(word: str) -> str:
    """Return a key that inflections and listed synonyms share. Snowball joins the forms that the dictionary lacks."""
    lemma = lemmatize_word(word)
    return stem_lemma(_CANONICAL_SYNONYMS.get(lemma, lemma))


@lru_cache(maxsize=16_384)
def extract_stems(text: str) -> frozenset[str]:
    return frozenset(map(stem_word, tokenize(text)))


_CANONICAL_SYNONYMS = {word: group.split()[0] for group in SYNONYM_GROUPS for word in group.split()}
