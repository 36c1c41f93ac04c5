"""Digests of an example's image and video files, by which a resumed run notices that one has changed."""

from collections.abc import Iterable
from pathlib import Path

from opsd.data import frames_in
from opsd.errors import as_user_error
from opsd.file_digests import FileDigests
from opsd.preprocessing.split import short_hash
from opsd.types import ImageSource, VideoSource, View


def media_digest(views: Iterable[View], digests: FileDigests) -> int:
    """Return one hash of the contents of all image and video files in `views`, which does not depend on their paths.

    It is 0 if there are none. Embedded media are left out, since the row's own digest covers them. `digests` caches
    each file's hash.
    """
    with as_user_error("its media cannot be read", OSError):
        paths: list[Path] = []
        for view in views:
            for medium in view.media:
                paths += _files_of(medium)
        file_digests = [digests.of(path).encode() for path in dict.fromkeys(paths)]
    return short_hash(*file_digests) if file_digests else 0


def _files_of(medium: ImageSource | VideoSource) -> list[Path]:
    """Return the files that an image or a video consists of: one, or one for each frame, or none if it is embedded."""
    content = medium.path if isinstance(medium, ImageSource) else medium.content
    if isinstance(content, Path) and content.is_dir():
        content = frames_in(content)
    items = content if isinstance(content, tuple) else (content,)
    return [item for item in items if isinstance(item, Path)]
