"""Rewrite lemmas.json for the default vocabulary and the words of questions: `python -m agent.search.lemma_table`."""

import json

from agent.search.lemmas import TABLE_PATH, LemmaTable, compute_lemma, compute_stem
from agent.search.words import GENERIC_VERBS, HANDLING_WORDS, STOP_WORDS, SYNONYM_GROUPS, tokenize
from agent.vocabulary.activities import load_builtin_activities
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.hierarchy import generalize_narration
from agent.vocabulary.normalization import load_verb_lemmas


def build_table() -> LemmaTable:
    texts = {*STOP_WORDS, *GENERIC_VERBS, *HANDLING_WORDS, *SYNONYM_GROUPS}
    for entry in load_default_entries():
        texts |= {entry.text, entry.scene, *generalize_narration(entry.text)}
    for activity in load_builtin_activities().values():
        texts |= {activity.label, activity.narration}
    lemmas = {word: compute_lemma(word) for word in {*tokenize(" ".join(texts)), *load_verb_lemmas()}}
    lemmas |= {lemma: compute_lemma(lemma) for lemma in lemmas.values()}
    return {"lemmas": lemmas, "stems": {lemma: compute_stem(lemma) for lemma in set(lemmas.values())}}


if __name__ == "__main__":
    TABLE_PATH.write_text(json.dumps(build_table(), sort_keys=True, separators=(",", ":")) + "\n")
