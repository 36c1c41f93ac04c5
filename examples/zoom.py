"""An environment in which the model can enlarge a part of its chart, and look again. Settings: zoom.yaml."""

from typing import Any

from PIL import Image, ImageOps

import opsd


class Chart:
    def reset(self, images: list[Image.Image]) -> None:
        self.chart = images[0]

    def zoom(self, left: float, top: float, right: float, bottom: float) -> list[dict[str, Any]]:
        """Show a part of the chart, enlarged.

        Args:
            left: The part's left edge, from 0 to 100 percent of the chart's width.
            top: Its top edge, from 0 to 100 percent of the chart's height.
            right: Its right edge.
            bottom: Its bottom edge.
        """
        if not (0 <= left <= right - 5 <= 95 and 0 <= top <= bottom - 5 <= 95):
            raise ValueError("The part must lie between 0 and 100, and be at least 5 wide and 5 high.")
        width, height = self.chart.size
        part = self.chart.crop((left * width / 100, top * height / 100, right * width / 100, bottom * height / 100))
        return [{"type": "image", "image": ImageOps.contain(part, self.chart.size)}]


def with_advice(row: opsd.Row) -> str:
    """Return what the teacher is asked."""
    return f"{row.question} First zoom in on the top of that bar, with the axis in view. Then give the number alone."
