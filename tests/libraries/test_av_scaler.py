"""A worker can convert video frames after the trainer has, where torch's would hang."""

import av
import numpy as np
import pytest

import stoker


class Converted:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), index, np.uint8))
        return frame.to_ndarray(format="bgra", threads=2)


@pytest.mark.foreign_resources
def test_a_worker_does_not_use_the_trainers_scaler():
    dataset = Converted()
    expected = [dataset[index].tolist() for index in range(4)]
    with stoker.DataLoader(dataset, None, num_workers=1, timeout=30) as loader:
        assert [frame.tolist() for frame in loader] == expected
