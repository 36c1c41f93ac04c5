"""Episodes of several turns: the user's tools and environments, and playing a model in them. Start at `playing.py`."""

from opsd.episodes.environments import Environments
from opsd.episodes.openings import view_with_opening, with_opening
from opsd.episodes.playing import begin_episodes, finish_episodes, replies_of
from opsd.episodes.transcripts import transcript_of, turns_of
