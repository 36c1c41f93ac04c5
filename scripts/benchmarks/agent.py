"""The agent that the random models are made to play: its prompts, its tool and its turns.

Every byte is a token, so the lengths here are exact. Each text is a function of the one before it, which gives both
trainers the same episodes.
"""

import random
import time
from functools import wraps
from pathlib import Path
from string import ascii_lowercase

from transformers.utils import get_json_schema

from tests.support.files import write_rows
from tests.support.forced_turns import qwen3_tokenizer

PROMPT_TOKENS = 1000
TURNS = 4
TURN_TOKENS = (56, 72)  # the fewest and the most, with the stop id
OBSERVATION_TOKENS = 200
EPISODE_TOKENS = TURNS * max(TURN_TOKENS) + (TURNS - 1) * OBSERVATION_TOKENS  # at most
MEAN_SLEEP = 2.0  # seconds
QUICK_TOOL = f"{__name__}:find"
SLOW_TOOL = f"{__name__}:find_slowly"

_TOKENS_AROUND_A_RESULT = 24  # that Qwen3's template writes
_CALL = '\n<tool_call>\n{{"name": "find", "arguments": {{"key": "{key}"}}}}\n</tool_call>'
_CALL_TOKENS = 52
_KEY_LETTERS = 5


def find(key: str) -> str:
    """Finds a page.

    Args:
        key: The page's key.
    """
    return _letters(random.Random(key), OBSERVATION_TOKENS - _TOKENS_AROUND_A_RESULT)


@wraps(find)  # the model is shown the same tool
def find_slowly(key: str) -> str:
    time.sleep(sleep_for(key))
    return find(key)


def sleep_for(key: str) -> float:
    """Return the seconds that `find_slowly` takes. They are exponential: most calls are quick, and a few are slow."""
    return random.Random(f"sleep {key}").expovariate(1 / MEAN_SLEEP)


def script(prompt: str, sample: int) -> list[str]:
    """Return an episode's turns. Each is random letters, and all but the last end in a call."""
    draw = random.Random(f"{prompt} {sample}")
    turns = []
    for _ in range(TURNS - 1):
        thought = _letters(draw, draw.randint(*TURN_TOKENS) - _CALL_TOKENS - 1)
        turns.append(thought + _CALL.format(key=_letters(draw, _KEY_LETTERS)))
    return [*turns, _letters(draw, draw.randint(*TURN_TOKENS) - 1)]


def write_tasks(folder: Path, count: int) -> str:
    """Write prompts of random letters, which have `PROMPT_TOKENS` with the template and its account of the tool."""
    empty_chat = [{"role": "user", "content": ""}]
    template_ids = qwen3_tokenizer().apply_chat_template(
        empty_chat, tools=[get_json_schema(find)], add_generation_prompt=True, return_dict=False
    )
    draw = random.Random(0)
    rows = [{"prompt": _letters(draw, PROMPT_TOKENS - len(template_ids))} for _ in range(count)]
    return write_rows(folder / "rows.jsonl", rows)


def _letters(draw: random.Random, count: int) -> str:
    return "".join(draw.choices(ascii_lowercase, k=count))
