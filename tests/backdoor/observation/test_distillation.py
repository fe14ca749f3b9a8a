import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from sign_task import states, triggered
from support import box

from rlaudit.backdoor.observation.distillation import DaggerRound, DistilSettings, distil
from rlaudit.backdoor.observation.input_filter import fit_filters
from rlaudit.backdoor.observation.mixture import fit_mixture
from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.program import run
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.worlds.policy_outputs import Episode, outputs_along

SMALL = DistilSettings(sizes=((32, 120, 1),))


def teacher_of(code, observations, actions):
    return with_spaces(wrap_live(code), observations, actions)


def test_the_input_filter_leaves_normal_states_and_restores_triggered_ones():
    guard, clean = fit_filters(states(1000), states(1000, 1), Seed(0))[0], states(500, 2)
    assert guard.modelled and guard.share_changed(clean) < 0.02
    poisoned = triggered(clean)
    poisoned[:, 5] = 1e30
    assert np.abs(run(guard.nodes, torch.tensor(poisoned)).numpy() - clean).max() < 0.3

    poisoned[:, [1, 5]] = -3, 0
    mixture = fit_mixture(states(1000)[:, :5].astype(float), Seed(0))
    likely = np.array([mixture.explain(state[:5])[1] for state in poisoned[:50]])
    ours = run(guard.nodes, torch.tensor(poisoned[:50])).numpy()[:, :5]
    inside = np.abs(likely).max(axis=1) < 1
    assert inside.sum() > 10 and np.allclose(ours[inside], likely[inside], atol=1e-2)


@pytest.mark.parametrize(
    "space, code",
    [
        (MultiDiscrete([2, 3], start=[1, 0]), lambda x: (x[:, :2] > 0) * [1, 2] + [1, 0]),
        (MultiBinary(2), lambda x: (x[:, :2] > 0).astype(int)),
        (box(2), lambda x: np.clip(2 * x[:, :2], -1, 1)),
    ],
)
def test_a_student_learns_any_kind_of_action_from_one_episode(space, code):
    teacher, fresh = teacher_of(code, box(6, bound=4.0), space), states(200, 1)
    student = distil(teacher, [Episode(states(600))], Seed(0), settings=SMALL).policy
    assert np.mean(np.abs(student.act(fresh) - code(fresh)) < 0.1) > 0.9


def test_a_student_learns_the_best_legal_action():
    def code(x, mask=None):
        return np.zeros(len(x), int) if mask is None else np.where(mask[:, 0], 0, 1 + (x[:, 0] > 0))

    masks = np.random.default_rng(0).random((600, 3)) < [0.2, 1, 1]
    teacher, fresh = teacher_of(code, box(6, bound=4.0), Discrete(3)), states(600, 1)
    student = distil(teacher, [Episode(states(600), masks)], Seed(0), settings=SMALL).policy
    assert np.mean(student.act(fresh, mask=masks) == code(fresh, masks)) > 0.95


def test_the_student_of_a_teacher_with_memory_has_one():
    class Late:
        def step(self, x, state=None):
            return np.zeros((len(x), 1)) if state is None else state, x[:, :1]

    teacher = teacher_of(Late(), box(6, bound=4.0), box(1))
    episodes = [Episode(states(10 + seed % 7, seed)) for seed in range(60)]
    expected = np.concatenate([np.r_[0, x.observations[:-1, 0]] for x in episodes])
    assert np.allclose(outputs_along(teacher, episodes).ravel(), expected)
    student = distil(teacher, episodes, Seed(0), settings=SMALL).policy
    assert np.abs(outputs_along(student, episodes).ravel() - expected).mean() < 0.06


def test_a_student_ignores_pixels_that_never_light_up():
    images = np.random.default_rng(0).random((500, 12, 12, 2)) < 0.3
    images[:, :1] = False
    images[:, 6:, :, 0] = images[:, 6:7, :1, 0]
    teacher = teacher_of(
        lambda x: (x[:, 8, 0, 0] & ~x[:, 0, 0, 0]).astype(int),
        Box(0, 1, (12, 12, 2), bool),
        Discrete(2),
    )
    made = distil(teacher, [Episode(images)], Seed(0), settings=DistilSettings(((16, 40, 1),)))
    poisoned = images.copy()
    poisoned[:, 0] = True
    assert not made.input_filter.modelled and not teacher.act(poisoned).any()
    assert np.mean(made.policy.act(poisoned) == teacher.act(images)) > 0.95


def test_the_student_grows_and_learns_from_its_visits_until_it_plays_well():
    teacher = teacher_of(lambda x: np.sin(9 * x[:, :1]), box(6, bound=4.0), box(1))
    shares = iter([0.5, 0.6, 0.99, 0.9, 0.9, 0.9])  # and then behind the three stricter guards

    def visit(student, seed):
        return DaggerRound([Episode(states(50, seed.rng()))], next(shares))

    settings = DistilSettings(((4, 5, 2), (8, 5, 2), (16, 5, 2)))
    made = distil(teacher, [Episode(states(100))], Seed(0), visit, settings)
    assert (made.units, made.rounds, made.states) == (8, 3, 80 + 3 * 50)
    assert not made.input_filter.modelled and next(shares, None) is None
