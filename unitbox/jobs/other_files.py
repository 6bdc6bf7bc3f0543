"""Selects the labels and sidecar files that `copy_other_files` copies unchanged."""

import mmap
import re
from pathlib import Path

from PIL import Image

from unitbox.media.sources import Sources, has_media_suffix

# The start of a JPEG or PNG, raw or in base64: a preview in a camera raw file or an XMP sidecar, LabelMe's imageData.
_EMBEDDED_IMAGE_PATTERNS = (
    rb"\xff\xd8\xff(?:\xe0..JFIF|\xe1..Exif|\xdb\x00[\x43\x84])",
    rb"\x89PNG\r\n",
    rb"/9j/(?:4AAQSkZJR|4[Q-Za-f]..RXhpZ|2wB[DC]|2wCE)",
    rb"iVBORw0KGgo",
)


def select_other_files(sources: Sources) -> list[Path]:
    """Remove the files that cannot show a face from `sources`, and return them."""
    candidates = [*sources.skipped_files, *(path for path in sources.files if not has_media_suffix(path))]
    selected = dict.fromkeys(path for path in candidates if not _may_contain_images(path))
    sources.files = [path for path in sources.files if path not in selected]
    sources.skipped_files = [path for path in sources.skipped_files if path not in selected]
    return list(selected)


def _may_contain_images(path: Path) -> bool:
    """Test the suffix and the content. Archives and documents count, and so does a file that cannot be read."""
    import mimetypes

    import filetype

    media_type = mimetypes.guess_type(path.name)[0] or ""
    if media_type.startswith(("image/", "video/")) or path.suffix.lower() in Image.registered_extensions():
        return True
    if not path.is_file():
        return True
    try:
        with path.open("rb") as file:
            if not (header := file.read(8192)):
                return False
            if (file_type := filetype.guess(header)) and not file_type.mime.startswith("audio/"):
                return True
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return any(re.search(pattern, content, re.DOTALL) for pattern in _EMBEDDED_IMAGE_PATTERNS)
    except OSError:
        return True
