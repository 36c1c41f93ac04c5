"""A teacher context: a function that gives what a teacher reads, from a row and perhaps its graded samples."""

import inspect
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from PIL import Image

from opsd.config import Config, PluginSettings
from opsd.data import as_row, with_question, with_slots
from opsd.errors import blame
from opsd.plugins import Plugin, Sample, TeacherPrompt, load_plugin
from opsd.teacher.built_in_contexts import BUILT_IN_CONTEXTS
from opsd.types import Example, ImageSource, View


@dataclass(frozen=True)
class Context:
    plugin: Plugin
    reads_samples: bool  # if not, it is applied as each row is read, and so checked at the start

    @classmethod
    def load(cls, settings: PluginSettings, role: str, config: Config) -> Self:
        objects = {**config.objects, **BUILT_IN_CONTEXTS}
        plugin = load_plugin("context", settings.name, settings.arguments, f"{role}.context", objects)
        with plugin.blamed():
            parameters = inspect.signature(plugin.target).parameters
        required = [
            each for each in parameters.values() if each.default is each.empty and each.kind < each.KEYWORD_ONLY
        ]
        return cls(plugin, len(required) > 1 or "samples" in parameters)

    def of_row(self, example: Example, view: View) -> View:
        with blame(example.origin):
            return self._view(view, self.plugin(as_row(example, view)))

    def of_samples(self, example: Example, view: View, samples: Sequence[Sample]) -> list[View | None]:
        """None for a sample that the teacher does not score."""
        with blame(example.origin):
            told = self.plugin(as_row(example, view), samples)
            told = told if isinstance(told, list | tuple) else [told] * len(samples)
            if len(told) != len(samples):
                raise self.plugin.error(f"returned {len(told)} prompts for {len(samples)} samples")
            views = {id(each): each for each in told}  # images are encoded once for each distinct prompt
            views = {key: None if each is None else self._view(view, each) for key, each in views.items()}
        return [views[id(each)] for each in told]

    def _view(self, view: View, told: Any) -> View:
        told = TeacherPrompt(told) if isinstance(told, str) else told
        if not isinstance(told, TeacherPrompt) or not isinstance(told.text, str | None):
            raise self.plugin.error(f"should return text or an opsd.TeacherPrompt, and returned {told!r:.200}")
        if not isinstance(told.images, list | tuple | None):
            raise self.plugin.error(f"should give `images` as a list, and gave a {type(told.images).__name__}")
        images = view.images if told.images is None else tuple(map(self._source, told.images))
        if told.text is not None and not (told.text.strip() or images or view.videos):
            raise self.plugin.error("returned an empty prompt")
        messages = view.messages if told.text is None else with_question(view.messages, told.text)
        return replace(view, messages=with_slots(messages, len(images), len(view.videos)), images=images)

    def _source(self, image: Any) -> ImageSource:
        if isinstance(image, str | PathLike):
            return ImageSource(Path(image).expanduser())
        if not isinstance(image, Image.Image):
            raise self.plugin.error(f"should give PIL images or paths, and gave a {type(image).__name__}")
        with self.plugin.blamed():
            image.save(file := io.BytesIO(), "PNG", compress_level=0)
        return ImageSource(file.getvalue())
