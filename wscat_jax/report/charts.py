"""Gives charts their common style, and encodes charts and images for a page or as a PDF."""

import base64
import io
import warnings
from typing import NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.image import imsave

WIDTH = 9  # The width of every chart, in inches.

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # Text stays text, and the browser finds the glyphs of any script.
    "svg.hashsalt": "wscat",  # The same chart always gives the same bytes.
    "text.parse_math": False,
}
# Decorates a function that draws, so that it takes this style and none of the user's settings.
styled = style.context(_STYLE, after_reset=True)


class Chart(NamedTuple):
    """A finished figure. As text it is a data URL, so that a page needs no other file."""

    figure: Figure

    def __str__(self) -> str:
        """Returns the chart as the data URL of an SVG image."""
        return _data_url("svg+xml", self._to_bytes("svg", metadata={"Date": None}))

    def pdf(self) -> bytes:
        """Returns the chart as the content of a PDF file."""
        return self._to_bytes("pdf", metadata={"CreationDate": None})

    @styled
    def _to_bytes(self, file_format: str, metadata: dict[str, None]) -> bytes:
        """Returns the figure as the content of a file, without the `metadata` that is None."""
        buffer = io.BytesIO()
        # In SVG, Matplotlib only measures the text, so a glyph that its font lacks does no harm.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            self.figure.savefig(buffer, format=file_format, metadata=metadata)
        return buffer.getvalue()


def image_url(image: np.ndarray) -> str:
    """Returns an image [H, W, C] in [0, 1] as the data URL of a PNG.

    The first three channels are shown as colours. An image with fewer shows its first in grey.
    """
    channels = [0, 1, 2] if image.shape[-1] >= 3 else [0, 0, 0]
    buffer = io.BytesIO()
    imsave(buffer, np.ascontiguousarray(np.clip(image[..., channels], 0, 1)))
    return _data_url("png", buffer.getvalue())


def _data_url(image_type: str, content: bytes) -> str:
    """Returns the data URL of a file whose media type is image/`image_type`."""
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
