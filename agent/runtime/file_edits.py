"""Applies the user's edits of a file's earlier import to the results of a new one."""

from collections.abc import Iterable
from dataclasses import replace

from agent.journal.file_edits import FileEdit
from agent.model.types import EMPTY_PREDICTION, ClipResult, Prediction


def apply_edits(result: ClipResult, edits: Iterable[FileEdit]) -> ClipResult:
    """`edits` are those that overlap the result's clip. An erased range needs nothing, as it has no clips."""
    for edit in edits:
        if correction := edit.correction:
            prediction = Prediction(correction.text, correction.confidence or 0.0, True, correction.scene)
            result = replace(result, smoothed=prediction, smoothed_confidence=None)
        elif edit.kind == "narration":
            result = replace(result, current=EMPTY_PREDICTION, smoothed=None, next="")
        elif edit.kind == "activity" and result.activity_scores:
            scores = {key: score for key, score in result.activity_scores.items() if key in edit.kept_activities}
            result = replace(result, activity_scores=scores)
    return result
