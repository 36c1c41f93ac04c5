"""The column names that trainers and public datasets use for each field of a row. The manual lists the same."""

import re
from functools import lru_cache

# If a row has several columns for its answer or its system prompt, the name that is listed first takes priority.
CONVERSATION_KEYS = ("messages", "conversations", "conversation", "texts")
CHAT_ONLY_KEYS = ("chosen", "contents")  # these are the prompt only if they hold a chat
QUESTION_KEYS = ("problem", "question", "query", "instruction")
SHORT_ANSWER_KEYS = (
    "final_answer",
    "answer",
    "answers",
    "ground_truth",
    "expected_answer",
    "correct_answer",
    "short_answer",
    "answer_key",
    "answer_text",
    "answer_index",
    "answer_index_from_1",
    "answer_idx",
    "gt_answer",
    "correct_choice_idx",
)
REPLY_KEYS = ("completion", "response", "output", "chosen")
# The column names that are recognised for each field.
COLUMN_NAMES = {
    "prompt": ("prompt", *CONVERSATION_KEYS, *QUESTION_KEYS, "question_stem", "input"),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "options": ("options", "choices", "candidates"),
    "answer": (*SHORT_ANSWER_KEYS, *REPLY_KEYS, "label", "target", "solution"),
    "verdict": ("label", "kto_tag", "correct", "is_correct"),  # false means that the row's reply is wrong
    "images": ("images", "image", "imgname", "image_path", "image_paths", "img", "img_filename", "decoded_image"),
    "videos": ("videos", "video", "video_path"),
    "teacher_images": ("teacher_images", "teacher_image", "bbox_images"),
    "teacher_videos": ("teacher_videos", "teacher_video"),
    "audio": ("audios", "audio", "audio_path"),
    "bbox": ("bbox", "bbox_xywh"),
}
# Datasets that those names would misread. Each has the columns that identify it, and the `data.columns` that it needs.
PUBLIC_SETS: dict[str, tuple[set[str], dict[str, str | None]]] = {
    "AQuA-RAT": ({"question", "options", "rationale", "correct"}, {"answer": "correct"}),
    "HellaSwag": ({"ctx", "endings", "label"}, {"prompt": "ctx", "options": "endings", "answer_index": "label"}),
    "MathVista": ({"pid", "question", "query"}, {"prompt": "query"}),
    "MedMCQA": ({"question", "opa", "opb", "cop"}, {"answer": "cop"}),
    "OpenThoughts": ({"problem", "solution", "messages", "conversations"}, {"prompt": "problem", "system": None}),
    "ScreenSpot": ({"img_filename", "instruction", "bbox", "data_type", "data_source"}, {"bbox_xywh": "bbox"}),
    "WinoGrande": ({"sentence", "option1", "option2"}, {"prompt": "sentence", "answer_index_from_1": "answer"}),
}
# Datasets of programming problems. Each has the columns that identify it, and the others that the `code` grader reads.
CODE_SETS = {
    "HumanEval": ({"test", "entry_point"}, {"code_prefix"}),
    "MBPP": ({"test_list"}, {"test", "test_imports", "test_setup_code", "challenge_test_list"}),
    "APPS": ({"input_output"}, {"starter_code"}),
    "LiveCodeBench": ({"public_test_cases"}, {"private_test_cases", "metadata", "starter_code"}),
    "SDPO": ({"tests"}, {"entry_point", "fn_name", "code_prefix"}),
    "Prime Intellect": ({"verification_info"}, set()),
    "others": ({"test_cases"}, {"entry_point", "fn_name"}),
}

PROMPT_KEYS = COLUMN_NAMES["prompt"]
MEDIA_KEYS = {field: COLUMN_NAMES[field] for field in ("images", "videos", "teacher_images", "teacher_videos")}
_PUBLIC_PROMPT_KEYS = [str(mapping["prompt"]) for _, mapping in PUBLIC_SETS.values() if "prompt" in mapping]
# One of these names distinguishes a table's header from a title, and a JSON row from an object that wraps the rows.
ROW_KEYS = (*PROMPT_KEYS, "elements", *CHAT_ONLY_KEYS, "question_content", "test_list", *_PUBLIC_PROMPT_KEYS)
# The columns that are recognised in any spelling. All others keep their names exactly as the file has them.
KNOWN_KEYS = frozenset(name for names in COLUMN_NAMES.values() for name in names) | {
    "id",
    "teacher_prompt",
    "history",
    "reward_model",
    "hint",
    "table",
    "elements",
    "objects",
    "image_id",
    "file_name",
}

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov", ".m4v", ".mpg", ".mpeg")
AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Return a name in snake case: `Teacher Prompt`, `teacher-prompt` and `teacherPrompt` give `teacher_prompt`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip()).lower()
