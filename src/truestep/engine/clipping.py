"""The limit on the gradient's norm: a fixed one, or one that follows the run's own norms."""

from typing import Any, Literal

ClipNorm = float | Literal["auto"] | None
# A low quantile, since a higher one rises along with an explosion.
RECENT_UPDATES, QUANTILE = 100, 0.2


class FixedLimit:
    """A constant limit, or none."""

    def __init__(self, limit: float | None) -> None:
        self._limit = limit

    def limit(self, phase: str | None, norm: float) -> float | None:
        return self._limit

    def remember(self, phase: str | None, norm: float) -> None:
        """Do nothing: a fixed limit doesn't depend on earlier norms."""


class AutoLimit:
    """A quantile of a phase's recent norms. These are the global batch's, so all ranks agree."""

    def __init__(self) -> None:
        self._norms: dict[str, list[float]] = {}

    def limit(self, phase: str | None, norm: float) -> float:
        norms = sorted(self._norms.get(phase or "") or [norm])
        return norms[int(QUANTILE * len(norms))]

    def remember(self, phase: str | None, norm: float) -> None:
        if norm > 0:  # a limit of zero would end all learning
            norms = self._norms.setdefault(phase or "", [])
            norms.append(norm)
            del norms[:-RECENT_UPDATES]

    def state_dict(self) -> dict[str, Any]:
        return {phase: list(norms) for phase, norms in self._norms.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._norms = {phase: list(norms) for phase, norms in state.items()}


def clipping_at(clip_norm: ClipNorm) -> FixedLimit | AutoLimit:
    return AutoLimit() if clip_norm == "auto" else FixedLimit(clip_norm)
