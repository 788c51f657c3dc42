"""How often `narrator ask` affirms true and false yes-or-no questions about labelled recordings.

    python -m benchmarks.questions LABELS.csv

A true question asks for a label that fills at least `MIN_SECONDS` of its recording. A false one asks for another
recording's label, whose object no label of this recording names. An unrelated one asks for a default narration that
shares no word with any label.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import typer

from agent.config.loader import load_settings
from agent.journal.reader import JournalFilter
from agent.journal.schema import get_journal_path
from agent.search.answering import answer_question
from agent.search.searcher import JournalSearcher
from agent.search.words import extract_stems
from agent.sources.names import sanitize_name
from agent.vocabulary.default import load_default_entries
from benchmarks.harness import NARRATOR, report_result, run_timed, temporary_state_directory
from exporters.evaluation.labels import Label, read_labels

MIN_SECONDS = 5.0
_PARTICLES = ("on", "off", "up", "down", "out", "around", "apart")


class Question(NamedTuple):
    kind: str
    file: Path
    text: str


def split_label(label: str) -> tuple[str, str]:
    """Return the verb with its particle, and the object."""
    words = label.split()
    verb_length = 2 if len(words) > 2 and words[1] in _PARTICLES else 1
    return " ".join(words[:verb_length]), " ".join(words[verb_length:])


def derive_questions(labels: Sequence[Label], count: int, seed: int) -> Iterator[Question]:
    """Yield up to `count` questions of each kind, taken from the recordings in turn."""
    seconds_by_file: defaultdict[Path, Counter[str]] = defaultdict(Counter)
    for label in labels:
        seconds_by_file[label.file][label.answers["current"]] += round(1000 * ((label.end or 0) - (label.start or 0)))
    true_texts = {
        file: sorted(text for text, milliseconds in totals.items() if milliseconds >= 1000 * MIN_SECONDS)
        for file, totals in seconds_by_file.items()
    }
    stems = {file: extract_stems(" ".join(totals)) for file, totals in seconds_by_file.items()}
    all_texts, all_stems = sorted(set(chain(*true_texts.values()))), set().union(*stems.values())
    false_texts = {
        file: [text for text in all_texts if stems[file].isdisjoint(extract_stems(split_label(text)[1]))]
        for file in true_texts
    }
    unrelated = sorted(
        {entry.text for entry in load_default_entries() if all_stems.isdisjoint(extract_stems(entry.text))}
    )
    candidates = {"true": true_texts, "false": false_texts, "unrelated": dict.fromkeys(true_texts, unrelated)}
    generator = random.Random(seed)
    for kind, texts_by_file in candidates.items():
        shuffled = [
            [Question(kind, file, format_question(text)) for text in generator.sample(texts, len(texts))]
            for file, texts in sorted(texts_by_file.items())
        ]
        yield from islice(filter(None, chain(*zip_longest(*shuffled))), count)


def format_question(label: str) -> str:
    verb, noun = split_label(label)
    return f"Did I {verb} the {noun}?" if noun else f"Did I {verb}?"


def main(labels: Path, count: int = 20, seed: int = 0, state_dir: Path | None = None) -> None:
    """Narrate each recording as its own camera. With --state-dir, keep the journal there, or use the one kept."""
    questions = list(derive_questions(read_labels(labels), count, seed))
    with temporary_state_directory() as directory:
        settings = load_settings(state_dir=state_dir or directory / "state")
        if not get_journal_path(settings.state_dir).exists():
            for file in sorted({question.file for question in questions}):
                run_timed(*NARRATOR, "run", file, "--no-upgrade", "--state-dir", settings.state_dir)
        searcher = JournalSearcher.open(settings)
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for kind, file, text in questions:
            response = answer_question(text, JournalFilter(camera=sanitize_name(file.stem)), settings, searcher)
            counts[kind][response.certainty] += 1
            report_result(text, kind=kind, file=file.name, confidence=response.confidence, answer=response.answer)
    for kind, certainties in counts.items():
        report_result(f"{kind} questions", count=certainties.total(), **certainties)


if __name__ == "__main__":
    typer.run(main)
