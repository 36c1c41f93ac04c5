"""What the study compares. Each method is the recipe with these settings changed."""

from scripts.study.jobs import Settings

_SFT: Settings = {"loss.routing": "sft", "train.learning_rate": 5e-4}

# Three passes over 32 labelled rows. One long step lets the seed draw those rows, so that the seeds cover that choice.
_FORM = _SFT | {"train.steps": 1, "train.prompts_per_step": 32, "train.mini_batches": 4}
_FORM |= {"train.ppo_epochs": 3, "train.warmup_steps": 0, "train.lr_schedule": "constant"}

# Up to five tiles. They take several times as long as one, so there are half as many steps.
_SHARPER: Settings = {"teacher.processor": {"size": {"longest_edge": 1024}}, "train.steps": 20}

_ANSWER: Settings = {
    "teacher.model": "self",
    "teacher.prompt_template": "{{ prompt }}\nThe correct answer is {{ answer }}. Repeat the correct answer.",
    "train.steps": 24,
}

# The best of each of these two, on the tuning set, is trained with several seeds. The first wins a tie.
CONTROLS = {"form_slow": _FORM | {"train.learning_rate": 2e-4}, "form": _FORM}
DISTILLATIONS: dict[str, Settings] = {
    "500m": {},
    "500m_sharper": _SHARPER,
    "500m_sharper_reverse": _SHARPER | {"loss.beta": 1},
    "self_answer": _ANSWER,
}
SHUFFLED = {"self_shuffled": _ANSWER | {"teacher.shuffle_privilege": True}}  # nothing is chosen by its score
METHODS: dict[str, Settings] = {
    **CONTROLS,
    "sft": _SFT | {"train.epochs": 1},
    **DISTILLATIONS,
    **SHUFFLED,
}

PROBED = {"500m": 256, "500m_sharper": 48, "self_answer": 120}  # each teacher, with the most questions that it answers
