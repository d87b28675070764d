"""Pipelines over albumentations, MONAI, WebDataset and PyAV."""

import io

import albumentations
import av
import numpy as np
import pytest
import torch
import webdataset as wds
from monai import transforms

import stoker

pytestmark = pytest.mark.foreign_resources

IMAGE = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)


def with_albumentations():
    compose = albumentations.Compose(
        [albumentations.GaussNoise(p=1), albumentations.HorizontalFlip()], seed=1
    )
    return lambda _: compose(image=IMAGE)["image"].tobytes()


def with_monai():
    compose = transforms.Compose([transforms.RandGaussianNoise(1.0), transforms.RandFlip(0.5)])
    compose.set_random_state(1)
    return lambda _: np.asarray(compose(IMAGE.astype(np.float32))).tobytes()


def resumes_in_a_later_epoch(build):
    """Returns the first two epochs."""
    with build() as unbroken:
        first, between = list(unbroken), unbroken.state_dict()
        items = iter(unbroken)
        second, inside = [next(items), next(items)], unbroken.state_dict()
        second += items
        third = list(unbroken)
    for state, rest in ((between, second), (inside, second[2:])):
        with build() as pipeline:
            pipeline.load_state_dict(state)
            assert [list(pipeline), list(pipeline)] == [rest, third]
    return first, second


each_library = pytest.mark.parametrize("augment", [with_albumentations, with_monai])


@each_library
def test_worker_processes_repeat_no_noise(augment):
    with stoker.Pipeline(range(8)).map(augment(), 2, "process") as pipeline:
        assert len({*pipeline, *pipeline}) == 16


@each_library
def test_with_a_seed_it_repeats_and_resumes(augment):
    def build(*workers):
        return stoker.Pipeline(range(6), seed=0).map(augment(), *workers)

    first, second = resumes_in_a_later_epoch(lambda: build(2, "process"))
    assert len({*first, *second}) == 12
    assert first == list(build()) == list(build(1))


@each_library
def test_without_a_seed_an_inline_map_gives_the_librarys_noise_and_resumes(augment):
    first, second = resumes_in_a_later_epoch(lambda: stoker.Pipeline(range(6)).map(augment()).prefetch())
    assert first + second == list(map(augment(), range(12)))


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: wds.WebLoader(data, batch_size=None)])
def test_a_seeded_webdataset(tmp_path, wrap):
    for shard in range(3):
        with wds.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for number in range(4):
                writer.write({"__key__": f"{shard}-{number}", "txt": ""})

    def source():
        data = wds.WebDataset(str(tmp_path / "{0..2}.tar"), shardshuffle=3, detshuffle=True, seed=1)
        return wrap(data.compose(wds.detshuffle(4, 2, seed=1)).to_tuple("__key__"))

    first, second = resumes_in_a_later_epoch(lambda: stoker.prefetch(source()))
    assert first != second
    assert len(first) == 12


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, stoker.DataLoader])
def test_a_loader_forks_from_the_thread_after_the_trainer_has_decoded_video(kind):
    def batches():
        yield from kind(range(4), None, num_workers=1, timeout=20)

    with av.open(video := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=24)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((480, 640, 3), "uint8"))))
        container.mux(stream.encode())
    video.seek(0)
    with av.open(video) as container:
        assert [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert list(stoker.prefetch(batches())) == [0, 1, 2, 3]
