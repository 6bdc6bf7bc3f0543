"""The ISO base media file format, which is the container of HEIF, AVIF and JPEG 2000."""

import io
import struct
from collections.abc import Iterator

_CODED_IMAGE_TYPES = frozenset({b"hvc1", b"av01", b"grid"})
_HIDDEN_FLAG = 1
_ALPHA_URNS = (b"urn:mpeg:hevc:2015:auxid:1\0", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha\0")
# Decoder configuration, geometry and colour. Other properties hold descriptions, times and camera parameters.
_KEPT_PROPERTIES = frozenset(
    {b"hvcC", b"av1C", b"a1op", b"a1lx", b"lsel", b"ispe", b"pixi", b"pasp", b"clap", b"irot", b"imir", b"auxC"}
    | {b"colr", b"clli", b"mdcv", b"amve", b"ndwt"}
)


def iterate_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the payload of each box."""
    start = 0
    while start + 8 <= len(content):
        size, kind = struct.unpack_from(">I4s", content, start)
        header_size = 8
        if size == 1:
            size, header_size = int.from_bytes(content[start + 8 : start + 16]), 16
        end = start + max(size, header_size) if size else len(content)
        yield kind, content[start + header_size : end]
        start = end


def read_boxes(content: bytes) -> dict[bytes, bytes]:
    """Return the payload of the first box of each type."""
    return dict(reversed(list(iterate_boxes(content))))


def create_box(kind: bytes, *parts: bytes) -> bytes:
    return b"".join([struct.pack(">I4s", sum(map(len, parts)) + 8, kind), *parts])


def extract_images(content: bytes, *, primary_only: bool) -> bytes | None:
    """Return a HEIF or AVIF file with only the top-level images of `content`, their tiles and their alpha planes.

    The coded data is unchanged. Return None if the file is a sequence, or uses 32-bit item ids or other derived images.
    """
    boxes = read_boxes(content)
    if b"moov" in boxes:
        return None
    meta = read_boxes(boxes[b"meta"][4:])
    property_boxes = read_boxes(meta[b"iprp"])
    entries = list(iterate_boxes(meta[b"iinf"][8 if meta[b"iinf"][0] else 6 :]))
    has_short_ids = not any(box[0] for box in (meta[b"pitm"], meta.get(b"iref", b"\0"), property_boxes[b"ipma"]))
    if not has_short_ids or meta[b"iloc"][0] > 1 or any(entry[0] != 2 for _, entry in entries):
        return None
    # Item ids stay as pairs of bytes.
    entry_by_id = {entry[4:6]: entry[:12] for _, entry in entries}  # Up to the item type, without the name.
    properties = list(iterate_boxes(property_boxes[b"ipco"]))
    associations = _read_associations(property_boxes[b"ipma"])
    references = [(kind, box[:2], _split_ids(box[4:])) for kind, box in iterate_boxes(meta.get(b"iref", b"")[4:])]

    item_ids = {meta[b"pitm"][4:6]}
    if not primary_only:
        dependent_ids = {from_id for kind, from_id, _ in references if kind in (b"thmb", b"auxl")}
        dependent_ids.update(*[to_ids for kind, _, to_ids in references if kind == b"dimg"])
        for item_id, entry in entry_by_id.items():
            if entry[8:] in _CODED_IMAGE_TYPES and not entry[3] & _HIDDEN_FLAG and item_id not in dependent_ids:
                item_ids.add(item_id)
    for kind, from_id, to_ids in references:
        if kind == b"auxl" and item_ids.intersection(to_ids):
            payloads = [properties[index - 1][1] for index, _ in associations[from_id] if index]
            if any(payload[4:].startswith(_ALPHA_URNS) for payload in payloads):
                item_ids.add(from_id)
    item_ids.update(*[to_ids for kind, from_id, to_ids in references if kind == b"dimg" and from_id in item_ids])
    if any(entry_by_id[item_id][8:] not in _CODED_IMAGE_TYPES for item_id in item_ids):
        return None

    kept_ids = sorted(item_ids)
    used_indices = {index for item_id in kept_ids for index, _ in associations[item_id] if index}
    kept_indices = sorted(index for index in used_indices if properties[index - 1][0] in _KEPT_PROPERTIES)
    new_indices = {index: position for position, index in enumerate(kept_indices, 1)}
    association_parts = [struct.pack(">II", 1, len(kept_ids))]  # Flag 1 selects 15-bit indices.
    for item_id in kept_ids:
        values = [
            new_indices[index] | essential << 15 for index, essential in associations[item_id] if index in new_indices
        ]
        association_parts.append(struct.pack(f">2sB{len(values)}H", item_id, len(values), *values))
    reference_boxes = []
    for kind, from_id, to_ids in references:
        if from_id in item_ids and (targets := [to_id for to_id in to_ids if to_id in item_ids]):
            reference_boxes.append(create_box(kind, from_id, len(targets).to_bytes(2), *targets))
    item_boxes = [create_box(b"infe", entry_by_id[item_id], b"\0") for item_id in kept_ids]
    kept_properties = create_box(b"ipco", *(create_box(*properties[index - 1]) for index in kept_indices))
    tables = [
        create_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        create_box(b"pitm", meta[b"pitm"]),
        create_box(b"iinf", bytes(4), len(kept_ids).to_bytes(2), *item_boxes),
        create_box(b"iref", bytes(4), *reference_boxes) if reference_boxes else b"",
        create_box(b"iprp", kept_properties, create_box(b"ipma", *association_parts)),
    ]
    item_data = _read_item_data(meta[b"iloc"], content, meta.get(b"idat", b""), item_ids)
    brands = boxes[b"ftyp"].replace(b"tmap", b"mif1")  # That brand declares a gain map.

    def create_header(offset: int) -> bytes:
        locations = [struct.pack(">IBBH", 0, 0x44, 0, len(kept_ids))]
        for item_id in kept_ids:
            locations.append(struct.pack(">2sHHII", item_id, 0, 1, offset, len(item_data[item_id])))
            offset += len(item_data[item_id])
        return create_box(b"ftyp", brands) + create_box(b"meta", bytes(4), *tables, create_box(b"iloc", *locations))

    return create_header(len(create_header(0)) + 8) + create_box(b"mdat", *(item_data[item_id] for item_id in kept_ids))


def _split_ids(payload: bytes) -> list[bytes]:
    return [payload[start : start + 2] for start in range(0, len(payload), 2)]


def _read_associations(ipma: bytes) -> dict[bytes, list[tuple[int, int]]]:
    """Return the 1-based property indices of each item, each with its `essential` bit."""
    stream = io.BytesIO(ipma[8:])
    size = 1 + ipma[3] % 2
    associations = {}
    while item_id := stream.read(2):
        values = [int.from_bytes(stream.read(size)) for _ in range(int.from_bytes(stream.read(1)))]
        associations[item_id] = [divmod(value, 1 << (8 * size - 1))[::-1] for value in values]
    return associations


def _read_item_data(iloc: bytes, content: bytes, idat: bytes, item_ids: set[bytes]) -> dict[bytes, bytes]:
    stream = io.BytesIO(iloc[8:])

    def read_integer(size: int) -> int:
        return int.from_bytes(stream.read(size))

    version = iloc[0]
    offset_size, length_size = divmod(iloc[4], 16)
    base_offset_size, index_size = divmod(iloc[5], 16)
    item_data = {}
    while item_id := stream.read(2):
        source = idat if version and read_integer(2) else content
        read_integer(2)  # The data reference index.
        base_offset = read_integer(base_offset_size)
        extents = []
        for _ in range(read_integer(2)):
            read_integer(index_size if version else 0)
            start = base_offset + read_integer(offset_size)
            extents.append(slice(start, start + (read_integer(length_size) or len(source))))
        if item_id in item_ids:
            item_data[item_id] = b"".join(source[extent] for extent in extents)
    return item_data
