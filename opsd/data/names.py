"""What other trainers call each field of a row. Within a tuple, an earlier name comes first."""

import re
from functools import lru_cache

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "texts")
QUESTION_KEYS = ("problem", "question", "query", "instruction")
PROMPT_KEYS = ("prompt", *CONVERSATION_KEYS, *QUESTION_KEYS)
ANSWER_KEYS = ("answer", "answers", "ground_truth", "completion", "response", "label", "solution", "output")
MEDIA_KEYS = {
    "images": ("images", "image", "imgname", "image_path", "image_paths", "img", "img_filename"),
    "videos": ("videos", "video", "video_path"),
    "teacher_images": ("teacher_images", "teacher_image", "bbox_images"),
    "teacher_videos": ("teacher_videos", "teacher_video"),
}
KNOWN_KEYS = frozenset((*PROMPT_KEYS, *ANSWER_KEYS, *(key for keys in MEDIA_KEYS.values() for key in keys))) | {
    "id",
    "teacher_prompt",
    "system",
    "history",
    "input",
    "reward_model",
    "hint",
    "table",
    "bbox",
}

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov", ".m4v", ".mpg", ".mpeg")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Teacher Prompt`, `teacher-prompt` and `teacherPrompt` are all `teacher_prompt`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip()).lower()
