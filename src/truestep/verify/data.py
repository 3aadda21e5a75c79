"""Whether a user's dataset gives the same example each time. A stream is tried as it is opened."""

from truestep.data.dataset_examples import (
    DatasetExamples,
    digest_of_batch,
    repeatable_digest,
    sample_of,
)
from truestep.data.examples import unwrapped
from truestep.data.own_state import OwnState
from truestep.data.spec import Data
from truestep.errors import listed
from truestep.state.generators import is_unseeded
from truestep.state.reachable import Reachable
from truestep.verify.guarantees import Guarantee, limited
from truestep.verify.late import acting_late, differing_numbers, fast_forward, numbers_in

FIX = (
    "Draw from the global generators of torch, NumPy or Python, which truestep seeds, "
    "and count by batch.step in a Task."
)
SEEDS = 4  # on which a fast-forwarded collate function is tried, since it may draw what it had


def limits_of_data(data: Data) -> dict[str, Guarantee]:
    """Return the guarantees that the datasets and the collate function limit."""
    state = data.own_state
    for split, examples in data.splits.items():
        if not isinstance(source := unwrapped(examples), DatasetExamples):
            continue
        with state.kept() as snapshot:
            is_stable = repeatable_digest(source) is not None
            changed = [change.name for change in snapshot.changes()]
        if is_stable and not (changed := _counters_that_act_late(source, state, changed)):
            continue
        cause = listed(changed, 4) or "an unseeded generator or running state"
        reason = f"An example of the {split} data changes as it is read again, through {cause}."
        drawn = [state.generators[name] for name in changed if name in state.generators]
        is_alike = _digests(source, state) == _digests(source, state)
        repeats = is_alike and not any(map(is_unseeded, drawn))
        names = ["resumable"] if repeats else ["repeatable", "resumable"]
        return dict.fromkeys(names, limited(f"{reason} {FIX}"))
    return {}


def _counters_that_act_late(
    examples: DatasetExamples, state: OwnState, changed: list[str]
) -> list[str]:
    if not changed:
        return []
    before = numbers_in(Reachable({"collate": state.collate}))
    with state.kept():
        sample_of(examples)
        counters = differing_numbers(before, numbers_in(Reachable({"collate": state.collate})))
    plain = _digests(examples, state)
    return acting_late(counters, lambda names: _digests(examples, state, names) != plain)


def _digests(
    examples: DatasetExamples, state: OwnState, late: list[str] | None = None
) -> list[str]:
    digests = []
    for seed in range(SEEDS):
        with state.kept():
            fast_forward(Reachable({"collate": state.collate}), late or ())
            digests.append(digest_of_batch(sample_of(examples, seed)))
    return digests
