from opsd.config.keys import FIELDS
from opsd.resuming.run_settings import FREE_SETTINGS, LENGTH_SETTINGS, SOURCE_SETTINGS, changed_settings
from tests.support.files import REPOSITORY
from tests.support.parts import make_config


def test_the_listed_settings_exist_and_the_manual_names_the_free_ones():
    assert {*FREE_SETTINGS, *SOURCE_SETTINGS, *LENGTH_SETTINGS} <= FIELDS.keys()
    manual = (REPOSITORY / "docs/resuming.md").read_text()
    assert [key for key in FREE_SETTINGS if f"`{key}`" not in manual] == []


def test_equal_settings_written_differently_are_no_change():
    earlier = make_config({"student.freeze": ["projector", "vision_tower"], "student.lora.r": 16})
    config = {"student.freeze": ["vision_tower", "projector"], "student.lora.merge": True, "train.steps": 100}
    assert changed_settings(earlier, make_config(config)) == {}
    assert changed_settings(earlier, make_config(config | {"student.processor.size": 3})).keys() == {
        "student.processor.size"
    }
