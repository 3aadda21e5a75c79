"""How a trial stood at one point of its run, read from its folder."""

from typing import Any

from truestep.run.job import Job
from truestep.storage.run_folder import RunFolder, pause_step

# The monitored score so far, signed so that lower is better, and the loss, which decides a tie.
Standing = list[float]
UNKNOWN: Standing = []  # it ran past this point unscored, as in an earlier grid, and so goes on
END = 1.0


def standing_of(job: Job, summary: dict[str, Any], share: float) -> Standing | None:
    """As it was after this share of its updates, however far it has come since. None if broken."""
    is_broken = summary["status"] in ("diverged", "failed")
    if not summary.get("total_steps") or (is_broken and share == END):
        return None
    folder, monitor = RunFolder(job.folder), str(job.config.trainer.monitor)
    step = pause_step(share, summary["total_steps"])
    at_pause = folder.step_details("pauses").get(step) if share < END else None
    if summary["status"] == "failed" or (is_broken and not at_pause and summary["step"] <= step):
        return None
    so_far = [line for line in folder.metrics() if monitor in line and line["step"] <= step]
    if at_pause:
        so_far.append(at_pause)
    elif summary["step"] > step and step not in [line["step"] for line in so_far]:
        return UNKNOWN
    sign = 1 if job.config.trainer.chosen_monitor_mode() == "min" else -1
    scored = [line for line in so_far if line.get(monitor) is not None]
    standings = [[sign * line[monitor], line.get("val/loss") or 0.0] for line in scored]
    return min(standings, default=None)
