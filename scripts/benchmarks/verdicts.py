"""How often `compare` and a sweep name a winner, among equal settings and with a true lead."""

import numpy as np

from truestep.analysis.significance import Verdict

COMPARISONS = 10_000
SEEDS = (2, 3, 5, 10)


def share_with_a_winner(settings: int, seeds: int, lead: float) -> float:
    draws = np.random.default_rng([settings, seeds]).normal(size=(COMPARISONS, settings, seeds))
    draws[:, 0] -= lead
    winners = 0
    for scores in draws:
        ordered = enumerate(sorted(scores, key=np.mean))
        winners += Verdict({str(i): dict(enumerate(row)) for i, row in ordered}).has_winner
    return winners / COMPARISONS


def main() -> None:
    print("| Settings |", " | ".join(f"{seeds} seeds" for seeds in SEEDS), "|")
    print("| --- " * (1 + len(SEEDS)) + "|")
    for settings, lead in ((2, 0), (10, 0), (2, 3), (10, 3)):
        name = (
            f"{settings}, one ahead by {lead} standard deviations" if lead else f"{settings}, equal"
        )
        shares = [f"{share_with_a_winner(settings, seeds, lead):.1%}" for seeds in SEEDS]
        print(f"| {name} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
