"""The `doctor` command. It takes train's overrides, and writes no run."""

from collections import Counter
from contextlib import ExitStack
from textwrap import indent

from truestep.commands.train import dry_job
from truestep.run.job import Job
from truestep.utils.console import say
from truestep.utils.formatting import counted

MARKS = {"untested": "n/a", "warning": "warning", "fault": "FAULT", "fatal": "FAULT"}


def doctor(overrides: list[str], config_dir: str | None) -> int:
    with dry_job(overrides, config_dir) as job:
        return _examine(job)


def _examine(job: Job) -> int:
    from truestep.doctor.examination import examine
    from truestep.run.dry_run import DryRun

    counts: Counter[str] = Counter()
    with ExitStack() as cleanup:
        run = DryRun(job.config, cleanup)
        for claim, findings in examine(lambda: run.data, run.new_probe, run.new_trainer):
            if findings is None:
                counts["skipped"] += 1
                continue
            marks = [MARKS[finding.severity] for finding in findings]
            counts.update(marks)
            say(f"{min(marks, default='ok'):8} {claim}")
            for finding in findings:
                text = f"{finding.place}: {finding.evidence}\n{finding.fix.strip()}"
                say(indent(text.rstrip(), " " * 11))
    verdict = counted(counts["FAULT"], "fault") if counts["FAULT"] else "Healthy: no fault"
    verdict += f", {counted(counts['warning'], 'warning')}."
    if counts["skipped"]:
        verdict += (
            f" {counted(counts['skipped'], 'check')} would mean nothing before that is fixed."
        )
    say(f"\n{verdict}")
    return 1 if counts["FAULT"] else 0
