"""`Faces`, `Face` and their schema."""

import json
import pickle

import numpy as np
import pytest

from unitbox import Faces
from unitbox.faces import FACE_FIELDS


@pytest.mark.parametrize("seed", range(20))
def test_faces_round_trip_and_each_array_has_its_singular(seed):
    rng = np.random.default_rng(seed)
    fields = [field for index, field in enumerate(FACE_FIELDS) if index < 2 or rng.random() < 0.5]
    arrays = {field.attribute: rng.integers(3, size=(3, *field.shape)).astype(field.dtype) for field in fields}
    faces = Faces(width=9, height=9, **arrays)
    assert Faces.from_dict(json.loads(json.dumps(faces.to_dict()))) == faces
    for index, face in enumerate(pickle.loads(pickle.dumps(list(faces)))):
        box, score = face
        assert (box, score) == (face.box, face.score)
        for field in FACE_FIELDS:
            expected = arrays[field.attribute][index] if field in fields else None
            assert np.array_equal(getattr(face, field.key), expected)
