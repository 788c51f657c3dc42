from itertools import pairwise
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from agent.sources.filming_time import FilmingTime, TimeSource
from agent.sources.recordings import Recording, VideoFile, group_chapters, resolve_overlaps


def make_file(name, start=1000, duration=10, source=TimeSource.TAG):
    return VideoFile(Path(name), duration, name, 1, FilmingTime(start, source))


def get_names_and_starts(recordings):
    return [[(str(file.path), file.filming_time.start) for file in recording.files] for recording in recordings]


def test_group_chapters_joins_both_naming_schemes_within_one_directory():
    names = ["GX020042.MP4", "GX010043.MP4", "gx010042.mp4", "b/GX030042.MP4", "GP010007.MP4", "GOPR0007.MP4"]
    assert get_names_and_starts(group_chapters(map(make_file, names))) == [
        [("gx010042.mp4", 1000), ("GX020042.MP4", 1010)],
        [("GX010043.MP4", 1000)],
        [("b/GX030042.MP4", 1000)],
        [("GOPR0007.MP4", 1000), ("GP010007.MP4", 1010)],
    ]


def test_group_chapters_leaves_time_for_missing_chapter():
    recordings = group_chapters(make_file(f"GH0{number}0042.MP4") for number in (1, 3, 4))
    expected = [[("GH010042.MP4", 1000)], [("GH030042.MP4", 1020), ("GH040042.MP4", 1030)]]
    assert get_names_and_starts(recordings) == expected


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 50)), max_size=12))
def test_resolve_overlaps_separates_estimated_times(intervals):
    source = TimeSource.MODIFICATION_TIME
    recordings = [Recording((make_file("a", end - duration, duration, source),)) for end, duration in intervals]
    resolved = resolve_overlaps(recordings)
    spans = sorted((item.filming_time.start, item.filming_time.start + item.duration) for item in resolved)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    assert [end for _, end in spans[-1:]] == sorted(end for end, _ in intervals)[-1:]
    assert resolve_overlaps(resolved) == resolved


def test_resolve_overlaps_keeps_order_of_files_copied_together():
    source = TimeSource.MODIFICATION_TIME
    files = [make_file("a", 995, 5, source), make_file("b", 980, 20, source), make_file("tagged", 990)]
    resolved = resolve_overlaps([Recording((file,)) for file in files])
    assert get_names_and_starts(resolved) == [[("a", 975)], [("b", 980)], [("tagged", 990)]]
