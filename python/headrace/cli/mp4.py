"""Encodes frames as H.264 in MP4, with the 4:2:0 colour that every player takes."""

import io
from collections.abc import Iterable
from typing import Any

import av
from av.video.reformatter import Colorspace

from headrace import Error

_QUALITY = "18"  # x264's constant rate factor. At this one the loss is hard to see.
# Players guess the colour matrix from the size unless the stream names it.
_COLOUR = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709"}


def encode_mp4(frames: Iterable[Any], size: tuple[int, int], frames_per_second: int) -> bytes:
    """Each frame is a NumPy array of RGB bytes, [height, width, 3]."""
    encoded = io.BytesIO()
    try:
        with av.open(encoded, "w", format="mp4") as container:
            options = {"crf": _QUALITY, **_COLOUR}
            stream = container.add_stream(
                "h264", frames_per_second, options, width=size[0], height=size[1], pix_fmt="yuv420p"
            )
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)))
            container.mux(stream.encode())
    except (av.FFmpegError, ValueError) as error:
        raise Error(f"cannot encode the video: {error}") from error
    return encoded.getvalue()
