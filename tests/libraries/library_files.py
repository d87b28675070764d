"""The same 32 small pictures, in each library's file format."""

import io
from pathlib import Path

import av
import datasets
import h5py
import lmdb
import numpy as np
import webdataset
from PIL import Image

COUNT, SIDE, CLASSES, SHARDS = 32, 32, 4, 4
PIXELS = np.random.default_rng(0).integers(0, 256, (COUNT, SIDE, SIDE, 3), np.uint8)
LABELS = [index % CLASSES for index in range(COUNT)]

datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # five seconds after each pass over shuffled Parquet


def png(index):
    Image.fromarray(PIXELS[index]).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_all(folder: Path):
    for write in (
        write_images,
        write_arrays,
        write_tars,
        write_parquet,
        write_hdf5,
        write_lmdb,
        write_videos,
    ):
        write(folder)


def write_images(folder):
    for index, label in enumerate(LABELS):
        path = folder / "images" / f"class{label}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(index))


def write_arrays(folder):
    (folder / "scans").mkdir()
    for index, pixels in enumerate(PIXELS):
        np.save(folder / "scans" / f"{index}.npy", pixels[..., 0].astype(np.float32))
        np.save(folder / "scans" / f"{index}-mask.npy", (pixels[..., 0] > 127).astype(np.float32))


def write_tars(folder):
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=COUNT // SHARDS, verbose=0) as writer:
        for index, label in enumerate(LABELS):
            writer.write({"__key__": str(index), "png": png(index), "cls": label})


def write_parquet(folder):
    images = [{"bytes": png(index), "path": None} for index in range(COUNT)]
    table = datasets.Dataset.from_dict({"image": images, "label": LABELS})
    table = table.cast_column("image", datasets.Image())
    table.save_to_disk(folder / "arrow")
    for shard in range(SHARDS):
        table.shard(SHARDS, shard).to_parquet(folder / f"{shard}.parquet")


def write_hdf5(folder):
    with h5py.File(folder / "images.h5", "w") as file:
        file.create_dataset("pixels", data=PIXELS, chunks=(1, SIDE, SIDE, 3), compression="gzip")
        file["labels"] = LABELS


def write_lmdb(folder):
    with lmdb.open(str(folder / "lmdb")) as environment, environment.begin(write=True) as transaction:
        for index in range(COUNT):
            transaction.put(b"%d" % index, png(index))


def write_videos(folder):
    for shard in range(SHARDS):
        with av.open(folder / f"{shard}.mkv", "w") as container:
            stream = container.add_stream("ffv1", rate=8, width=SIDE, height=SIDE, pix_fmt="bgr0")
            for pixels in PIXELS[shard::SHARDS]:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
            container.mux(stream.encode())
