"""Whether one attachment may go to a model's workers. The proxy never fetches or decodes one."""

import base64
import re
from dataclasses import replace

from proxy.backends.sight import Sight
from proxy.config.images import ImageSettings
from proxy.core.items import Media

_DEFAULT_COUNT, _DEFAULT_MB = 32, 20
_DISABLED = "this model is served without images"
_KINDS = {"image_url": "image", "input_audio": "audio clip", "audio_url": "audio clip"}
_KINDS |= {"file": "file", "video_url": "video"}
_SPACES = "\n\r\t "
_DATA = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# With no user's name and no backslash, every parser finds the same host.
_LINK = re.compile(r"(https?://[\w.:\[\]-]+)/[!-\[\]-~]{0,8000}", re.IGNORECASE | re.ASCII)
_FORMATS = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)",
    re.DOTALL,
)


class Unfit(Exception):
    """Its message says why, to the client and to the model."""

    code = "unsupported_content"


def kind_of(media: Media) -> str:
    return _KINDS.get(str(media.part.get("type")), "attachment")


class Rules:
    def __init__(self, sight: Sight, settings: ImageSettings) -> None:
        self._strict = strict = sight.only_images
        self._blind = _DISABLED if settings.enabled is False else sight.blind
        self._mb = settings.max_mb or (_DEFAULT_MB if strict else None)
        self._origins = settings.origins or () if strict else settings.origins
        count = settings.max_count or (_DEFAULT_COUNT if strict else None)
        self.most = min(filter(None, (count, sight.most)), default=None)

    def admit(self, media: Media, role: str) -> Media:
        """The attachment as it is to be sent. Raises `Unfit`."""
        if media.fault:
            raise Unfit(media.fault)
        if role == "assistant" or (self._strict and role not in ("user", "tool")):
            raise Unfit(f"a message of the role {role} holds only text")
        if kind_of(media) != "image":
            if self._strict:
                raise Unfit("this model is served without audio, video and files")
            return media
        if self._blind:
            raise Unfit(self._blind)
        match media.part.get("image_url"):
            case {"url": str(url)} | str(url):
                url = self._checked(url)
            case _:
                raise Unfit("it has no URL")
        part: dict[str, object] = {"type": "image_url", "image_url": {"url": url}}
        return replace(media, part=part) if self._strict else media

    def _checked(self, url: str) -> str:
        if head := _DATA.match(url):
            if self._mb and (len(url) - head.end()) * 3 // 4 > self._mb * 2**20:
                raise Unfit(f"it is larger than {self._mb:g} MB")
            return _plain(url, head.end()) if self._strict else url
        if self._origins is None:
            return url
        link = _LINK.fullmatch(url)
        if not link or {"*", link[1].lower()}.isdisjoint(self._origins):
            other = ", nor a URL that the operator allows" if self._origins else ""
            raise Unfit(f"it is not a data: URI in base64{other}")
        return link[1].lower() + url[link.end(1) :]


def _plain(url: str, start: int) -> str:
    """On one line and under its true type, as every engine takes it."""
    if not url.isascii():
        raise Unfit("it is not in base64")
    if any(space in url for space in _SPACES):
        url, start = url[start:].translate(dict.fromkeys(map(ord, _SPACES))), 0
    try:
        found = _FORMATS.match(base64.b64decode(url[start : start + 16], validate=True))
    except ValueError:
        found = None
    if not found:
        raise Unfit("it is not a PNG, JPEG, GIF, WebP or BMP file")
    head = f"data:image/{found.lastgroup};base64,"
    return url if url.startswith(head) else head + url[start:]
