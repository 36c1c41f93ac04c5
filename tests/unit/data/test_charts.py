import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from opsd.data.charts import CHARTS, COLOURS, choose_charts, write_chart_task
from tests.support.files import read_rows


def test_held_out_charts_are_never_trained_on():
    for seed in range(20):
        values = {
            split: {tuple(v for _, v in bars) for bars in charts} for split, charts in choose_charts(seed).items()
        }
        assert (len(values["train"]), len(values["eval"])) == (48, 24) and not values["train"] & values["eval"]


def test_answers_are_the_heights_drawn_and_no_prompt_gives_them_away(tmp_path, monkeypatch):
    monkeypatch.setitem(CHARTS, "eval", 3)
    write_chart_task(tmp_path / "eval.jsonl", "eval", seed=0)
    rows = read_rows(tmp_path / "eval.jsonl")
    assert len(rows) == 3 * 4
    for index, row in enumerate(rows):
        pixels = np.asarray(Image.open(tmp_path / row["images"][0]).convert("RGB"))
        bar = (pixels == np.round(np.array(to_rgb(COLOURS[3 - index % 4])) * 255)).all(-1)
        assert pixels.shape == (512, 512, 3)
        assert round(bar.any(1).sum() / (0.84 * 512) * 10) == int(row["answer"])
        assert not any(character.isdigit() for character in row["prompt"] + row["teacher_prompt"])
