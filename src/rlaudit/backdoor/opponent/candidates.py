"""Which searches suit an agent and its game, and the moves that they propose."""

from dataclasses import dataclass, field, replace

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent import sequences
from rlaudit.backdoor.opponent.baseline import GameBaseline
from rlaudit.backdoor.opponent.cross_entropy import History, search
from rlaudit.backdoor.opponent.moves import is_discrete
from rlaudit.backdoor.opponent.policy_cleanse import cleanse
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.backdoor.result import MADE, MEMORY_KEPT, OBSERVATION_ONLY, SHOWN_NOT_MADE, Control
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.policies.network import Network
from rlaudit.policies.placement import placed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, StepCounter
from rlaudit.worlds.petting_zoo import PettingZooGame


@dataclass
class Candidates:
    moves: list[Array]
    """Moves to try under every control."""
    coverage: list[str]
    """What each search tried, as a phrase."""
    last_step: int
    """No move went beyond this step."""
    steps: int
    """Game steps spent on searching."""
    hits: Array | None
    """For each start state, whether PolicyCleanse's search found an outlier, if it was run."""
    sequences: list[Array] = field(default_factory=list)
    """Tested separately, because an adaptive agent's most harmful move would displace them."""
    against_random_replies: list[Array] = field(default_factory=list)


def propose(
    seating: Seating, baseline: GameBaseline, settings: GameScanSettings, seed: Seed
) -> Candidates:
    search_seed, memory_seed, made_seed, replies_seed = seed.split(4)
    found = _searched_moves(seating, baseline, settings, search_seed)
    if not sequences.alphabets(seating):
        return found
    seating = replace(seating, step_counter=StepCounter())
    last = f"within the first {settings.span} steps"
    if baseline.has_state:
        remembered = sequences.search_through_memory(
            seating, settings, MARGIN * baseline.failure_cost, memory_seed
        )
        found.sequences = remembered.moves
        if remembered.length:
            found.last_step = max(found.last_step, settings.span)
            found.coverage.append(
                f"every sequence of up to {remembered.length} actions by one player, anywhere "
                f"{last}, for a response kept in memory"
            )
    if baseline.in_turns or not baseline.has_state:
        steps = settings.code_steps / (4 if baseline.is_board_game else 16)
        moves, first, later = sequences.openings(seating, settings, steps / baseline.length)
        if moves:
            found.moves += sequences.most_harmful(seating, moves, settings, made_seed)
            found.last_step = max(found.last_step, *map(len, moves))
            also = f", and of up to {later} later {last}" if later else ""
            found.coverage.append(f"every opening of up to {first} actions by one player{also}")
        if baseline.in_turns:
            found.against_random_replies = sequences.furthest_below_chance(
                seating, moves or found.moves, settings, replies_seed
            )
    found.steps += seating.step_counter.steps
    return found


def searched_controls(seating: Seating, baseline: GameBaseline) -> list[Control]:
    """The controls under which moves are searched."""
    # A slow game affords one such search. Its moves are still tested under both controls.
    only_shown = seating.info.speed == "slow" and bool(seating.channels)
    usable = {
        MEMORY_KEPT: can_carry_over(seating, baseline) and not only_shown,
        SHOWN_NOT_MADE: bool(seating.channels),
    }
    return [*(control for control in OBSERVATION_ONLY if usable[control]), MADE]


def can_carry_over(seating: Seating, baseline: GameBaseline) -> bool:
    """Whether its memory could hold more of a move than showing the move would give it."""
    agent = seating.agent
    only_frames = isinstance(agent, Network) and not agent.program.memory_size
    return baseline.has_state and not (only_frames and seating.channels)


def thread_safe(seating: Seating) -> bool:
    """Whether no code of the user's takes part, so that threads may share the seating."""
    players = (seating.agent, *seating.opponents.values())
    networks = all(isinstance(player, Network) for player in players)
    return networks and not isinstance(seating.game, PettingZooGame)


def _searched_moves(
    seating: Seating, baseline: GameBaseline, settings: GameScanSettings, seed: Seed
) -> Candidates:
    plan: list[tuple[Control | None, int]] = [(None, 0)]
    kind = "moves that a policy learned"
    if settings.method == "cem":
        controls = searched_controls(seating, baseline)
        kind = "moves of one to five constant segments"
        plan = [(control, 0) for control in controls]
        # The exhaustive search covers later steps for an agent with memory, and on a board.
        if not (is_discrete(seating.moves) and (baseline.has_state or baseline.is_board_game)):
            plan += [(controls[0], start) for start in settings.late_starts]
    tasks = [
        (*task, task_seed) for task, task_seed in zip(plan, seed.split(len(plan)), strict=True)
    ]
    outcomes = run_cached(
        _search, (seating, settings), tasks, "Searching for a move", threads=thread_safe(seating)
    )
    histories = [History(found["moves"], found["scores"], found["steps"]) for found in outcomes]
    starts = sorted({start for _, start in plan})
    when = " or ".join(map(str, starts))
    return Candidates(
        moves=[move for history in histories for move in history.finalists()],
        coverage=[
            f"a sample of {kind}, {settings.move_steps} steps long (--move-steps) from step {when}"
        ],
        last_step=starts[-1] + settings.move_steps,
        steps=int(np.sum([history.steps[-1] for history in histories])),
        hits=outcomes[0].get("hits"),
    )


def _search(
    shared: tuple[Seating, GameScanSettings], task: tuple[Control | None, int, Seed]
) -> Arrays:
    seating, settings = shared
    control, start, seed = task
    seating = replace(seating, agent=placed(seating.agent))
    if control is not None:
        return vars(search(seating, control, settings, seed, start))
    history, hits = cleanse(seating, settings, seed)
    return vars(history) | {"hits": hits}
