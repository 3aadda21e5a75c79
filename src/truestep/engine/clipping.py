"""The limit on the gradient's norm: a fixed one, or one that follows the run's own norms."""

from typing import Any, Literal

ClipNorm = float | Literal["auto"] | None
# A low quantile, since a higher one rises along with an explosion.
RECENT_UPDATES, QUANTILE = 100, 0.2


class Clipping:
    """Gives the limit. For "auto" it is a quantile of the global batch's recent norms, by phase."""

    def __init__(self, clip_norm: ClipNorm) -> None:
        self._clip_norm = clip_norm
        self._norms: dict[str, list[float]] = {}

    def limit(self, phase: str | None, norm: float) -> float | None:
        if self._clip_norm != "auto":
            return self._clip_norm
        norms = sorted(self._norms.get(phase or "") or [norm])
        return norms[int(QUANTILE * len(norms))]

    def remember(self, phase: str | None, norm: float) -> None:
        if self._clip_norm == "auto" and norm > 0:  # a limit of zero would end all learning
            norms = self._norms.setdefault(phase or "", [])
            norms.append(norm)
            del norms[:-RECENT_UPDATES]

    def state_dict(self) -> dict[str, Any]:
        return {phase: list(norms) for phase, norms in self._norms.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._norms = {phase: list(norms) for phase, norms in state.items()}
