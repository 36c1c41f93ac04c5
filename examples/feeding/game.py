"""A game of three or four turns, in which the player passes three animals by giving each its food.

Each user turn names an animal, and the last word of the reply is the food offered. A first mistake drops the player
into the cellar, whose animal must be fed before the route goes on. A second mistake loses.
"""

import re
from collections.abc import Sequence
from typing import Any

# The foods are arbitrary, so that a model cannot know them without being shown.
REGULARS = {
    "wolf": "tea",
    "bear": "soup",
    "fox": "cake",
    "owl": "rice",
    "lion": "fish",
    "horse": "corn",
    "cat": "jam",
    "dog": "pie",
}
STRANGERS = {"pig": "salt", "cow": "beans", "bird": "butter", "fly": "eggs"}  # on no training route
CELLAR_DWELLERS = {"rat": "bread", "bat": "milk", "snake": "cheese"}  # met only after a mistake
FOODS = REGULARS | STRANGERS | CELLAR_DWELLERS


class FeedingGame:
    """One episode of the game, as `rollout.environment` takes it."""

    def reset(self, route: Sequence[str], cellar: str, **row: Any) -> None:
        """Start at the route's first animal, which the row's prompt already names."""
        self.animals_ahead = list(route)
        self.cellar_dweller = cellar
        self.mistakes = 0

    def step(self, reply: str) -> str | None:
        """Offer the reply's food, and return the next animal, or None once the game is won or lost."""
        animal = self.animals_ahead.pop(0)
        words = re.findall(r"\w+", reply.lower())
        if not words or words[-1] != FOODS[animal]:
            self.mistakes += 1
            self.animals_ahead.insert(0, self.cellar_dweller)
        if self.mistakes > 1 or not self.animals_ahead:
            return None
        return self.animals_ahead[0]

    def get_reward(self) -> float:
        """Return 1 if the player has reached the end of the route, and otherwise 0."""
        return 0.0 if self.animals_ahead else 1.0
