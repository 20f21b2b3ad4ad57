"""Navigation to a goal on a grid. Each action is one of the candidate moves that the environment lists."""

import random

MOVES = {" north": (0, 1), " south": (0, -1), " west": (-1, 0), " east": (1, 0)}


class GridWorld:
    """The reward is 0.1 for a move towards the goal and -0.1 for any other, plus 1 for reaching the goal.

    An episode is truncated after the length of the shortest path plus `extra_move_count` moves.
    """

    def __init__(self, size: int = 4, extra_move_count: int = 2) -> None:
        self.size, self.extra_move_count = size, extra_move_count

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[str, dict]:
        cells = [(x, y) for x in range(self.size) for y in range(self.size)]
        self.position, self.goal = random.Random(seed).sample(cells, 2)
        self.remaining_moves = self._get_distance() + self.extra_move_count
        return self._format_observation(), {"candidates": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        previous_distance = self._get_distance()
        x, y = (min(max(a + b, 0), self.size - 1) for a, b in zip(self.position, MOVES[action], strict=True))
        self.position = x, y
        self.remaining_moves -= 1
        is_at_goal = self.position == self.goal
        reward = is_at_goal + (0.1 if self._get_distance() < previous_distance else -0.1)
        info = {"candidates": list(MOVES), "is_success": is_at_goal}
        return "\n" + self._format_observation(), reward, is_at_goal, self.remaining_moves == 0, info

    def _get_distance(self) -> int:
        return sum(abs(goal - x) for goal, x in zip(self.goal, self.position, strict=True))

    def _format_observation(self) -> str:
        east, north = (goal - x for goal, x in zip(self.goal, self.position, strict=True))
        offsets = [(north, "north" if north > 0 else "south"), (east, "east" if east > 0 else "west")]
        return f"Goal: {', '.join(f'{abs(offset)} {direction}' for offset, direction in offsets if offset)}\nMove:"
