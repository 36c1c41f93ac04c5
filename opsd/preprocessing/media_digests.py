"""Tells one version of an example's image and video files from another."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from opsd.data import frames_in
from opsd.errors import as_user_error
from opsd.file_digests import FileDigests
from opsd.preprocessing.split import short_hash
from opsd.types import ImageSource, VideoSource, View


def media_digest(views: Iterable[View], digests: FileDigests) -> int:
    """Hash the files that the views show, wherever they lie. It is 0 without any: embedded media are part of a row."""
    with as_user_error("its media cannot be read", OSError):
        paths = dict.fromkeys(path for view in views for medium in view.media for path in _files_of(medium))
        file_digests = [digests.of(path).encode() for path in paths]
    return short_hash(*file_digests) if file_digests else 0


def _files_of(medium: ImageSource | VideoSource) -> Iterator[Path]:
    content = medium.path if isinstance(medium, ImageSource) else medium.content
    if isinstance(content, Path) and content.is_dir():
        content = frames_in(content)
    for file in content if isinstance(content, tuple) else [content]:
        if isinstance(file, Path):
            yield file
