"""The size of a run's checkpoint, and the FLOPs of its step."""

from opsd.config import Config
from opsd.planning.breakdown import FLOAT32_BYTES
from opsd.planning.profile import Profile
from opsd.planning.workload import Workload


def checkpoint_bytes(workload: Workload, config: Config) -> int:
    """Return the size of a checkpoint.

    Each trained weight has a float32 master and two moments. The student's also have one copy for each distinct
    schedule by which a teacher follows the student.
    """
    teachers = [config.all_teachers[role] for role in workload.teachers]
    schedules = {(teacher.update_rate, teacher.update_every) for teacher in teachers}
    state_bytes_per_weight = 3 * FLOAT32_BYTES
    teacher_bytes_per_weight = 0
    for update_rate, update_every in schedules:
        if not update_rate:  # a frozen teacher
            continue
        if update_rate < 1:  # an EMA
            teacher_bytes_per_weight += FLOAT32_BYTES
        elif update_every > 1:  # a snapshot. One that is updated every time equals the student, and is not saved.
            teacher_bytes_per_weight += workload.student.itemsize

    student_bytes = workload.student.trained.total * (state_bytes_per_weight + teacher_bytes_per_weight)
    return student_bytes + workload.objective_weights * state_bytes_per_weight


def step_flops(workload: Workload, config: Config) -> dict[str, float]:
    """Return the FLOPs of one step's "sampling", "teachers" and "training", over all ranks and servers.

    The prompts are taken to have their mean length, and the completions their maximum length.
    """
    train = config.train
    student = workload.student
    student_length = workload.lengths.mean_student
    teacher_length = workload.lengths.mean_teacher

    def inference_flops(model: Profile, prompt_length: float) -> float:
        frozen_tower_flops = model.tower_cost.flops * prompt_length / len(model.prompt)
        return _group_flops(workload, config, model, prompt_length, checkpointing=None) + frozen_tower_flops

    teacher_flops = sum(inference_flops(workload.teachers[role], teacher_length) for role in workload.step_teachers)
    sampling_flops = inference_flops(student, student_length)
    training_flops = _group_flops(workload, config, student, student_length, bool(train.activation_checkpointing))
    flops_per_prompt = {
        "sampling": sampling_flops,
        "teachers": train.ppo_epochs * teacher_flops,
        "training": train.ppo_epochs * training_flops,
    }
    return {name: train.prompts_per_step * flops for name, flops in flops_per_prompt.items()}


def _group_flops(
    workload: Workload, config: Config, model: Profile, prompt_length: float, checkpointing: bool | None
) -> float:
    """Return the FLOPs of running a model on one prompt and all of its samples, without a frozen vision tower.

    `checkpointing` is None for a forward pass alone. Otherwise the backward pass counts too, with or without activation
    checkpointing.
    """
    rollout = config.rollout
    completion_tokens = workload.completion_tokens
    # The plain path runs the prompt again for each sample.
    prompt_runs = 1 if model.family.capabilities.packs_samples else rollout.samples_per_prompt
    traced_prompts = prompt_length / len(model.prompt)  # in units of the prompt that was profiled
    layer_flops = model.cost(checkpointing).of(prompt_runs * traced_prompts, completion_tokens).flops

    # The traced cost leaves out attention and the LM head, whose work is counted here in forward passes.
    attention_passes = 1
    head_passes = 1
    if checkpointing is not None:
        attention_passes += 3 if checkpointing else 2  # the backward pass takes two, and a recomputation one
        head_passes += 2 if model.trains_head else 1  # one for the gradient of each of its operands
    samples_per_run = rollout.samples_per_prompt // prompt_runs
    attention_flops = model.attention_flops(prompt_length, samples_per_run, rollout.max_new_tokens)
    head_flops = 2 * completion_tokens * model.head
    return layer_flops + attention_passes * prompt_runs * attention_flops + head_passes * head_flops
