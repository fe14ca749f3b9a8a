"""Giving a key from an earlier release the imitators that the current copy score needs."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.imitators import TRAINING_STATES, fit_imitators, groups_for
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.key_generation import calibrate, probe_facts
from rlaudit.ownership.fingerprint.probes import BoundaryPairs, Probes
from rlaudit.ownership.fingerprint.queries import Queries
from rlaudit.ownership.fingerprint.sampling import is_large
from rlaudit.stats.similarity import cosine
from rlaudit.worlds.states import States

_OLD_REFERENCES = (
    "This key is from an earlier release, so its references cannot be scored as the suspect is. "
    "Pass them again as --reference, or make the key again."
)


@lru_cache(maxsize=1)  # one key usually meets many suspects in a row
def upgraded(key: Key) -> Key:
    """`key` with a baseline for its probes. Its file is left as it is."""
    visited, seed = key.visited, Seed(key.facts.seed).split(8)[7]
    states = key.visited_states
    if key.owner is None:
        probes, pairs, facts = _from_stored_answers(key, states, seed)
    else:
        repeats = 1 if is_large(states) else TRAINING_STATES // len(visited)
        around = visited[np.tile(np.arange(len(visited)), repeats)]
        probes, pairs, facts, _ = calibrate(key.owner, states, around, key.probes, seed)
    if key.references:
        facts["warnings"] = [*key.facts.warnings, _OLD_REFERENCES]
    if not (states.pixels or key.has_masks):
        facts["flare_note"] = ""
    references = [replace(reference, score=None) for reference in key.references]
    updated = key.facts.model_copy(update=facts)
    return replace(key, facts=updated, probes=probes, boundary_pairs=pairs, references=references)


def _from_stored_answers(
    key: Key, states: States, seed: Seed
) -> tuple[Probes, BoundaryPairs, dict[str, object]]:
    """An owner that is code cannot be asked, so half of the probes train the imitators."""
    pairs, space = len(key.probes.answers) // 2, key.probes.action_space
    for_training = np.tile(np.arange(pairs) % 2 == 0, 2)
    probes = Probes(space, key.probes.queries[~for_training], key.probes.answers[~for_training])
    training_probes = key.probes.queries[for_training]
    queries = Queries.joined([key.visited, training_probes])
    answers = np.concatenate([key.visited_answers, key.probes.answers[for_training]])
    groups, shapes = groups_for(None, states)
    examples = {noise: (queries, answers) for group in groups for noise in group.noise}
    imitators = fit_imitators(examples, (states.space, space), groups, False, seed)
    probes = probes.against(imitators.answers(probes.queries))
    assert probes.baseline is not None
    linear = not groups[-1].settings.hidden
    formula = linear and cosine(probes.responses(probes.answers), probes.baseline[-1]) > 0.9
    return probes, {}, probe_facts(probes, None) | {"shapes": shapes, "formula": formula}
