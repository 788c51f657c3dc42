"""`narrator report`."""

import sys
from datetime import UTC, datetime
from typing import Annotated

from typer import Option

from agent.cli.options import CameraOption, ConfigOption, SinceOption, StateDirOption, UntilOption
from agent.errors import NarratorError
from agent.journal.report_formats import Grouping, ReportFormat, format_report

_BY_HELP = "Totals by activity, narration or scene; or a timeline of narrations (segment) or activities (episode)."


def report(
    by: Annotated[Grouping, Option("--by", help=_BY_HELP)] = "activity",
    output_format: Annotated[ReportFormat, Option("--format", help="The output format.")] = "table",
    since: SinceOption = None,
    until: UntilOption = None,
    camera: CameraOption = None,
    config: ConfigOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Print totals or a timeline from the journal. They account for all of the time, silence included."""
    from agent.config.loader import load_settings
    from agent.journal.reader import JournalFilter
    from agent.journal.report import build_report
    from agent.journal.schema import open_journal

    now = datetime.now(UTC)
    filters = JournalFilter.parse(since, until, camera, now)
    with open_journal(load_settings(config, state_dir=state_dir).state_dir) as db:
        try:
            sys.stdout.writelines(format_report(build_report(db, filters, by, now), output_format))
            sys.stdout.flush()
        except OSError as error:  # Outside this block, it would be reported as a failure of the journal.
            if isinstance(error, BrokenPipeError):
                return
            raise NarratorError(f"Cannot write the report: {error.strerror}.") from None
