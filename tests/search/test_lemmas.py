import subprocess
import sys

from agent.search.lemmas import compute_lemma, compute_stem, load_table
from agent.search.words import extract_stems
from agent.vocabulary.default import load_default_texts


def test_table_agrees_with_libraries():
    table = load_table()
    assert table["lemmas"] == {word: compute_lemma(word) for word in table["lemmas"]}
    assert table["stems"] == {lemma: compute_stem(lemma) for lemma in table["stems"]}


def test_word_outside_table_is_stemmed():
    assert "axolotls" not in load_table()["lemmas"] and extract_stems("axolotls") == extract_stems("axolotl")


def test_default_vocabulary_needs_no_lemmatizer():
    code = "import sys, agent.search.words as words; words.extract_stems(input()); print('simplemma' in sys.modules)"
    text = " ".join(load_default_texts())
    result = subprocess.run([sys.executable, "-c", code], input=text, capture_output=True, text=True, check=True)
    assert result.stdout == "False\n", "Run `python -m agent.search.lemma_table`."
