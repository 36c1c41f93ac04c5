"""Multi-turn episodes: the user's tools and environments, and the rules for what follows each of a model's turns.

Start at `playing.py`, whose `PlayedEpisode` is what a rollout engine drives. Then read:

- `environments.py`, which loads a run's tools and environments, with `tools.py` for the tools' schemas and
  `factories.py` for creating an environment's instances.
- `executors.py`, which runs one episode's `reset`, tool calls, `step` and `get_reward`. `reset_row.py` prepares the
  arguments of `reset`, and `return_values.py` parses what the user's code returns.
- `openings.py`, which adds the observation from `reset` to a prompt, and `transcripts.py`, which encodes a finished
  episode for any model.

The rest runs the user's code in the background and within a timeout. `calling.py` chooses a thread for each call,
`jobs.py` and `event_loop.py` run and interrupt plain and async functions, and `main_thread.py` uses `bytecode.py` to
detect code that works only on the main thread.
"""

from opsd.episodes.environments import Environments
from opsd.episodes.openings import view_with_opening, with_opening
from opsd.episodes.playing import begin_episodes, finish_episodes, replies_of
from opsd.episodes.transcripts import encode_trajectory, turns_of
