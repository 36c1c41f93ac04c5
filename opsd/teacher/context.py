"""Teacher contexts: the plug-ins that decide what a teacher is shown, from a row and optionally its graded samples."""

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
class ContextPlugin:
    """A loaded teacher context, which calls the plug-in, validates its result and converts that into a `View`.

    Attributes:
        plugin: The function that a teacher's `context` setting names.
        reads_samples: Whether it takes the graded samples as well as the row. If so, it runs after sampling. If not, it
            runs whenever a row is read, and so is checked on every row before training starts.
    """

    plugin: Plugin
    reads_samples: bool

    @classmethod
    def load(cls, settings: PluginSettings, role: str, config: Config) -> Self:
        """Load a teacher's context, and find out from its signature whether it takes the samples."""
        objects = {**config.objects, **BUILT_IN_CONTEXTS}
        plugin = load_plugin("context", settings.name, settings.arguments, f"{role}.context", objects)
        with plugin.reporting_failures():
            parameters = inspect.signature(plugin.target).parameters

        required_count = 0
        for parameter in parameters.values():
            is_positional = parameter.kind < parameter.KEYWORD_ONLY
            if is_positional and parameter.default is parameter.empty:
                required_count += 1
        return cls(plugin, reads_samples=required_count > 1 or "samples" in parameters)

    def view_for_row(self, example: Example, view: View) -> View:
        """Call a context that takes only the row, and return the teacher's `view` as the context changes it."""
        with blame(example.origin):
            result = self.plugin(as_row(example, view))
            return self._apply_result(view, result)

    def views_for_samples(self, example: Example, view: View, samples: Sequence[Sample]) -> list[View | None]:
        """Call a context that takes the samples, and return the teacher's view for each sample.

        The view is None for a sample that the teacher should not score. The context may return a list with one prompt
        for each sample, or a single prompt for all of them.
        """
        with blame(example.origin):
            results = self.plugin(as_row(example, view), samples)
            if not isinstance(results, list | tuple):
                results = [results] * len(samples)
            if len(results) != len(samples):
                raise self.plugin.error(f"returned {len(results)} prompts for {len(samples)} samples")

            # A prompt that several samples share is converted once, so that its images are encoded once.
            views_by_id: dict[int, View | None] = {}
            for result in results:
                if id(result) not in views_by_id:
                    views_by_id[id(result)] = None if result is None else self._apply_result(view, result)
        return [views_by_id[id(result)] for result in results]

    def _apply_result(self, view: View, result: Any) -> View:
        """Validate a prompt that the context returned, and return `view` with that question and those images.

        Where the prompt's text or images are None, the view keeps what it has.
        """
        prompt = TeacherPrompt(result) if isinstance(result, str) else result
        if not isinstance(prompt, TeacherPrompt) or not isinstance(prompt.text, str | None):
            raise self.plugin.error(f"should return text or an opsd.TeacherPrompt, and returned {prompt!r:.200}")
        if not isinstance(prompt.images, list | tuple | None):
            raise self.plugin.error(f"should give `images` as a list, and gave a {type(prompt.images).__name__}")

        images = view.images
        if prompt.images is not None:
            images = tuple(self._to_image_source(image) for image in prompt.images)
        messages = view.messages
        if prompt.text is not None:
            if not (prompt.text.strip() or images or view.videos):
                raise self.plugin.error("returned an empty prompt")
            messages = with_question(messages, prompt.text)
        return replace(view, messages=with_slots(messages, len(images), len(view.videos)), images=images)

    def _to_image_source(self, image: Any) -> ImageSource:
        """Convert a path or a PIL image from the context to an `ImageSource`. A PIL image is stored as PNG bytes."""
        if isinstance(image, str | PathLike):
            return ImageSource(Path(image).expanduser())
        if not isinstance(image, Image.Image):
            raise self.plugin.error(f"should give PIL images or paths, and gave a {type(image).__name__}")
        file = io.BytesIO()
        with self.plugin.reporting_failures():
            image.save(file, "PNG", compress_level=0)
        return ImageSource(file.getvalue())
