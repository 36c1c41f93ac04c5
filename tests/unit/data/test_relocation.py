"""One rule of relocation holds for a whole file, so a missing medium is never replaced by a namesake."""

import pytest

from opsd.data import Source
from opsd.errors import UserError
from tests.support.files import write_rows
from tests.support.parts import make_config


@pytest.fixture
def locate(tmp_path):
    def found_in(source, index):
        try:
            (example,) = source.examples(index)
        except UserError as error:
            return str(error)
        view = example.teacher
        path = view.images[0].path if view.images else view.videos[0].content
        return str((path[0] if isinstance(path, tuple) else path).relative_to(tmp_path))

    def locate(files, rows, **settings):
        """Returns each row's file or error, which must not depend on the order of reading."""
        for name in ["data/rows.jsonl", *files.split()]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        path = write_rows(tmp_path / "data/rows.jsonl", [{"prompt": "?", **row} for row in rows])
        data = make_config({"data": {"train": path, **settings}}).data
        indices = range(len(rows))
        alone = [found_in(Source(data.train[0], "data.train", data), index) for index in indices]
        for order in (indices, indices[::-1]):
            source = Source(data.train[0], "data.train", data)
            assert {index: found_in(source, index) for index in order} == dict(enumerate(alone))
        return alone

    return locate


@pytest.mark.parametrize("field", ["images", "teacher_images", "videos", "teacher_videos", "frames"])
@pytest.mark.parametrize("start", ["{here}/data", "/old/data", "C:\\old"])
def test_a_missing_medium_is_a_bad_row(locate, tmp_path, field, start):
    names = [f"{start.format(here=tmp_path)}/a/{number}.png" for number in (1, 2)]
    rows = [{"videos": [[name]]} if field == "frames" else {field: [name]} for name in names]
    missing, present = locate("data/a/2.png data/deep/b/1.png", rows)
    assert "a/1.png does not exist, and" in missing
    assert present == "data/a/2.png"


@pytest.mark.parametrize(
    ("files", "names", "cause"),
    [
        ("data/val/1.png", "/old/train/1.png", "lies in `val` and not in `train`"),
        ("data/dogs/1.png data/cats/2.png", "/old/cats/1.png", "lies in `dogs` and not in `cats`"),
        ("data/dogs/1.png data/dogs/2.png", "/old/cats/1.png /old/dogs/2.png", "/old/dogs/2.png is at"),
        ("images/1.png data/images/2.png", "images/1.png images/2.png", "images/2.png is at"),
        ("data/old/1.png data/2.png", "1.png 2.png", "2.png is at"),
        ("data/images/1.png", "/old/charts/1.png /old/crops/1.png", "would stand for both"),
        ("data/a/1.png data/b/2.png", "/old/x/1.png /old/x/2.png", "names fit both"),
        ("data/val/1.png data/train/2.png", "1.png 2.png", "names fit both"),
        ("data/a/1.png data/b/2.png data/a/3.png data/b/3.png", "1 2", "names fit both"),
    ],
)
def test_a_namesake_is_not_taken(locate, files, names, cause):
    assert cause in locate(files, [{"image": name} for name in names.split()])[0]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("data/images/1.png data/images/2.png", "/old/charts/1.png /old/charts/2.png"),
        ("data/val/1.png", "/old/validation/1.png"),
        ("data/coco/1.png data/gqa/1.png", "/mnt/a/coco/1.png /srv/gqa/1.png"),
        ("data/images/1.png crops/1.png", "images/1.png crops/1.png"),
        ("data/images/1.png data/images/1.png", "images/1.png /old/images/1.png"),
        ("data/part1/1.png data/part2/2.png", "1.png 2.png"),
        ("data/train2014/COCO_train2014_000000000001.jpg data/val2014/COCO_val2014_000000000002.jpg", "1 2"),
    ],
)
def test_media_that_moved_together_are_found(locate, files, names):
    assert locate(files, [{"image": name} for name in names.split()]) == files.split()


def test_the_students_images_bind_the_teachers(locate):
    rows = [{"image": "/old/a/2.png"}, {"teacher_image": "/old/a/1.png"}]
    assert "does not exist" in locate("data/a/2.png data/deep/b/1.png", rows)[1]


def test_media_root_settles_which_folder_is_meant(locate, tmp_path):
    rows = [{"image": "/old/train/1.png"}, {"image": "/old/train/2.png"}]
    found, missing = locate("data/val/1.png data/other/2.png", rows, media_root=str(tmp_path / "data/val"))
    assert found == "data/val/1.png"
    assert "does not exist" in missing
