"""The branching sweeper: the same grid, with each trunk run before the trials that leave it."""

from pathlib import Path

from truestep.distributed.process_group import as_on_main_rank
from truestep.run.job import Job
from truestep.storage.run_folder import RunFolder
from truestep.sweep.coordinator import Sweep
from truestep.sweep.trial import has_reached, say_once
from truestep.utils.keys import LENGTH_KEYS, flatten

LENGTHS = (*LENGTH_KEYS, "epochs")
MAY_DIFFER = ("scheduler.", *(f"trainer.{key}" for key in LENGTHS))  # within a family


def run_branching(sweep: Sweep, jobs: list[Job]) -> None:
    """Run one trial of each family, which works out the family's tree, and then follow that."""
    jobs = list({job.folder: job for job in jobs}.values())
    sweep.announce(jobs)
    summaries = as_on_main_rank([RunFolder(job.folder).summary() for job in jobs])
    earlier = {job.folder: summary for job, summary in zip(jobs, summaries, strict=True)}
    over = {job.folder: job for job in jobs if has_reached(earlier[job.folder], None)}
    families = _families(jobs, {folder for folder, one in earlier.items() if one.get("step")})
    if len(families) == len(jobs) > 1:
        say_once(f"No updates are shared: {_why_all_are_apart(jobs)}.")
    waiting = {job.name_in_sweep: job for job in jobs if job.folder not in over}
    trunks: dict[str, str | None] = {}
    firsts = []
    for family in families:
        left = [job.name_in_sweep for job in family if job.folder not in over]
        known = _trees_of([job for job in family if job.folder in over])
        if covering := [tree for tree in known if tree.keys() >= set(left)]:
            trunks |= covering[0]
        elif left:
            firsts.append(waiting.pop(left[0]))
    sweep.run_round([*over.values(), *firsts])

    for tree in _trees_of(firsts):
        trunks |= tree
    while waiting:
        due = [name for name in waiting if trunks.get(name) not in waiting]
        sweep.run_round([waiting.pop(name) for name in due])


def _trees_of(jobs: list[Job]) -> list[dict[str, str | None]]:
    """Return what each of these trials has worked out: the trunk of each one in its family."""
    details = as_on_main_rank([RunFolder(job.folder).branch_details() for job in jobs])
    return [one.get("trunks", {}) for one in details]


def _families(jobs: list[Job], begun: set[Path]) -> list[list[Job]]:
    """Group the trials that differ only in schedule and length, and tell each of its family."""
    families: dict[str, list[Job]] = {}
    for job in jobs:
        flat = flatten(job.config.plain()) | job.incidental
        alike = {key: value for key, value in flat.items() if not key.startswith(MAY_DIFFER)}
        families.setdefault(repr(job.folder if job.config.fork else alike), []).append(job)
    for family in (family for family in families.values() if len(family) > 1):
        # With the longest as the trunk, all others can run side by side.
        family.sort(key=lambda job: (job.folder not in begun, -_length_of(job)))
        configs = {job.folder: job.config for job in family}
        for job in family:
            job.family = configs
    return list(families.values())


def _length_of(job: Job) -> int:
    return next(filter(None, (getattr(job.config.trainer, key) for key in LENGTHS)))


def _why_all_are_apart(jobs: list[Job]) -> str:
    if any(job.config.fork for job in jobs):
        return "each fork goes on from its own checkpoint"
    return "any two trials differ in more than their schedule and their length"
