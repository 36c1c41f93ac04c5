"""Makes a random model say given turns, in opsd and in TRL alike.

Both trainers still compute every token's logits and draw from them. Only the id that comes of it is replaced.
A script is a function from a prompt's text and a sample's number to the turns of that episode.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from tests.support.checkpoints import EOS, SPECIAL_TOKENS, byte_tokenizer

# As in Qwen3's tokenizer, each of these has an id, and none is special.
QWEN3_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


class Played(NamedTuple):
    """An episode, as a trainer has it once it has ended."""

    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    loss_mask: tuple[bool, ...]


def qwen3_tokenizer(size=272):
    """Return a tokenizer of bytes, with Qwen3's tags and with its chat template as TRL ships it."""
    template = Path(find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"
    words = size - (EOS + 1) - len(QWEN3_TAGS)
    tokenizer = byte_tokenizer(SPECIAL_TOKENS[:3], words, chat_template=template.read_text())
    tokenizer.add_tokens(QWEN3_TAGS)
    return tokenizer


@contextmanager
def forcing_opsd(script):
    """Force the episodes that this process plays. Gives a list, which gets each step's episodes, sorted."""
    # opsd's modules would count towards the memory of TRL's process.
    from opsd.rollout import turn_seed
    from opsd.rollout.native.engine import NativeEngine
    from opsd.rollout.plain_engine import PlainEngine
    from opsd.rollout.sampler import Sampler

    steps = []
    turn_by_seed = {}
    ids_by_plan = {}
    real_plan = Sampler.plan
    real_choose = Sampler.choose

    def forced_plan(sampler, samples, steps, *arguments):
        plan = real_plan(sampler, samples, steps, *arguments)
        if turn_by_seed:
            remainders = [turn_by_seed[sample.seed][len(sample.ids) :] for sample in samples]
            ids_by_plan[id(plan)] = _by_step(remainders, steps).to(sampler.head.weight.device)
        return plan

    def forced_choose(sampler, hidden, plan, step):
        drawn = real_choose(sampler, hidden, plan, step)
        return ids_by_plan[id(plan)][step] if turn_by_seed else drawn

    def forced_play(real_play):
        def play(engine, episodes, *arguments):
            prompts = [tuple(episode.prompt.ids.tolist()) for episode in episodes]
            scripted = _scripted_turns(script, engine.backbone.family.tokenizer, prompts)
            for episode, turns in zip(episodes, scripted, strict=True):
                turn_by_seed.update({turn_seed(episode.turn_seed, number): ids for number, ids in enumerate(turns)})
            real_play(engine, episodes, *arguments)
            turn_by_seed.clear()
            ids_by_plan.clear()
            transcripts = [episode.transcript for episode in episodes]
            pairs = zip(prompts, transcripts, strict=True)
            steps.append(sorted(Played(prompt, transcript.ids, transcript.loss_mask) for prompt, transcript in pairs))

        return play

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(Sampler, plan=forced_plan, choose=forced_choose))
        for engine in (NativeEngine, PlainEngine):
            patches.enter_context(patch.object(engine, "play", forced_play(engine.play)))
        yield steps


def force_trl(trainer, script):
    """Force a `DistillationTrainer`'s episodes. Returns a list, which gets each step's episodes, sorted."""
    steps = []
    waiting = []  # of each episode between two turns: its ids so far, and the turns that it has left
    real_episodes = trainer._generate
    real_turn = trainer._generate_single_turn
    real_generate = trainer.model.generate

    def recorded_episodes(prompts):
        waiting.clear()
        result = real_episodes(prompts)
        episodes = zip(*result[:3], strict=True)
        played = [Played(tuple(prompt), tuple(ids), tuple(map(bool, mask))) for prompt, ids, mask in episodes]
        steps.append(sorted(played))
        return result

    def turns_left(history):
        index = next(index for index, (ids, _) in enumerate(waiting) if history[: len(ids)] == ids)
        return waiting.pop(index)[1]

    def forced_turn(prompt_ids, *arguments, **named):
        histories = [tuple(ids) for ids in prompt_ids]
        if waiting:
            scripted = [turns_left(history) for history in histories]
        else:
            scripted = _scripted_turns(script, trainer.processing_class, histories)
        waiting[:] = [(history + turns[0], turns[1:]) for history, turns in zip(histories, scripted, strict=True)]
        next_turns = [turns[0] for turns in scripted]
        forced_ids = iter(_by_step(next_turns, max(map(len, next_turns))).to(trainer.model.device))

        def keep_forced_id(_, logits):
            return torch.full_like(logits, -torch.inf).scatter_(1, next(forced_ids)[:, None], 0)

        def generate(**inputs):
            return real_generate(**inputs, logits_processor=[keep_forced_id])

        with patch.object(trainer.model, "generate", generate):
            return real_turn(prompt_ids, *arguments, **named)

    trainer._generate = recorded_episodes
    trainer._generate_single_turn = forced_turn
    return steps


def _scripted_turns(script, tokenizer, prompts):
    """Return the ids of each episode's turns. Episodes with equal prompts are numbered in their order."""
    texts = {prompt: tokenizer.decode(prompt) for prompt in set(prompts)}
    samples = Counter()
    scripted = []
    for prompt in prompts:
        turns = script(texts[prompt], samples[prompt])
        scripted.append([(*tokenizer.encode(turn), EOS) for turn in turns])
        samples[prompt] += 1
    return scripted


def _by_step(turns, steps):
    """Return [steps, turns] ids. A turn that has ended repeats its stop id."""
    return torch.tensor([[*turn[:steps], *[EOS] * (steps - len(turn))] for turn in turns]).T.contiguous()
