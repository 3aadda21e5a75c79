"""The commands `doctor` and `lr-find`. They take train's overrides, and write no run."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from textwrap import indent

from truestep.commands.train import dry_job
from truestep.errors import UsageError
from truestep.storage.files import write_json
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import answer, counted, nearby

MARKS = {
    "untested": "n/a",
    "limited": "limited",
    "warning": "warning",
    "fault": "FAULT",
    "fatal": "FAULT",
}


def doctor(overrides: list[str], config_dir: str | None) -> int:
    """Run all checks and print their findings. Return 1 if there is a fault."""
    counts: Counter[str] = Counter()
    with dry_job(overrides, config_dir) as job, ExitStack() as cleanup:
        from truestep.doctor.examination import examine
        from truestep.run.assembly import DryRun

        run = DryRun(job.config, cleanup)
        ways = run.new_probe, run.new_trainer, run.rehearse
        for claim, findings in examine(lambda: run.data, *ways, job.config.allow):
            if findings is None:
                counts["skipped"] += 1
                continue
            allow = job.config.allow
            marks = ["warning" if one.name in allow else MARKS[one.severity] for one in findings]
            counts.update(marks)
            answer(f"{min(marks, default='ok'):8} {claim}")
            for finding in findings:
                text = f"{finding.place}: {finding.evidence}\n{finding.fix.strip()}"
                if finding.name and finding.name not in allow:
                    text += f" To accept it: --allow {finding.name}"
                answer(indent(text.rstrip(), " " * 11))
    verdict = counted(counts["FAULT"], "fault") if counts["FAULT"] else "Healthy: no fault"
    verdict += f", {counted(counts['warning'], 'warning')}."
    if counts["skipped"]:
        skipped = counted(counts["skipped"], "check")
        verdict += f" {skipped} would mean nothing before that is fixed."
    answer(f"\n{verdict}")
    return 1 if counts["FAULT"] else 0


def lr_find(overrides: list[str], config_dir: str | None) -> int:
    """Train at a rising rate, and suggest one. Return 1 if the loss fell at none."""
    with dry_job(overrides, config_dir) as job:
        if RunFolder(job.folder).config_file.exists():
            raise UsageError(f"{job.folder} holds a run. Choose another hydra.run.dir.")
        from truestep.doctor.training_checks import range_test
        from truestep.reports.curves import draw_range_test
        from truestep.run.assembly import DryRun

        job.config.optimizer.lr = 1.0
        with ExitStack() as cleanup, DryRun(job.config, cleanup).new_trainer() as trainer:
            result = range_test(trainer)
        write_json(job.folder / "lr_find.json", asdict(result))
        answer(
            f"Tried {len(result.rates)} rates from {result.rates[0]:g} to {result.rates[-1]:.2g}."
        )
        answer(f"Plot: {nearby(draw_range_test(job.folder, **asdict(result)))}")
    if result.suggestion is None:
        answer("The loss did not fall at any rate. `truestep doctor` looks for the cause.")
        return 1
    answer(f"Suggested, a tenth of the rate at the lowest loss: optimizer.lr={result.suggestion:g}")
    return 0
