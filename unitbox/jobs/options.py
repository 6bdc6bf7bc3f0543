"""The options of a job, other than its sources and output directories."""

from collections.abc import Collection
from dataclasses import dataclass

from unitbox.errors import UnitBoxError
from unitbox.media.files import PathLike
from unitbox.media.frames import EncodingOptions

COPY_KINDS = ("draw", "blur", "heatmap")  # The kinds of output that are a copy of each source, under its own name.


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Each field is the option of `unitbox detect` with the same name."""

    style: str = "blur"
    keep: Collection[int] = ()
    faces: PathLike | None = None
    root: PathLike | None = None
    resume: bool = False
    overwrite: bool = False
    copy_other_files: bool = False
    codec: str | None = None
    quality: int | None = None
    mute: bool = False

    @property
    def encoding(self) -> EncodingOptions:
        return EncodingOptions(self.codec, self.quality, self.mute)

    def check_kinds(self, kinds: Collection[str]) -> None:
        """Raise `UnitBoxError` if an option has no meaning for a job that writes these `kinds` of output."""
        if self.resume and not kinds:
            raise UnitBoxError("resume requires an output directory, whose manifest records the completed sources")
        if self.keep and "blur" not in kinds and "review" not in kinds:
            raise UnitBoxError("keep requires blur or review")
        if self.faces is not None and "heatmap" in kinds:
            raise UnitBoxError("heatmap requires the network, which does not run on saved faces")
        for name in ("copy_other_files", "codec", "quality", "mute"):
            if getattr(self, name) and not any(kind in kinds for kind in COPY_KINDS):
                raise UnitBoxError(f"{name} requires blur, draw or heatmap")
