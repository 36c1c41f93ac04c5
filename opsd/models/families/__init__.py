"""The supported architectures, by the `model_type` of their config."""

from opsd.models.families.base import Family
from opsd.models.families.internvl import InternVL
from opsd.models.families.llava_onevision import LlavaOnevision
from opsd.models.families.qwen_vl import QwenVL
from opsd.models.families.smolvlm import SmolVLM
from opsd.models.families.text import Text

_SUPPORTED: tuple[type[Family], ...] = (LlavaOnevision, SmolVLM, QwenVL, InternVL, Text)
FAMILIES = {model_type: family for family in _SUPPORTED for model_type in family.model_types}
