import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from humble_lightning import HumbleError, ImageFolders
from humble_lightning.data.photos import read_photo, read_photos
from humble_lightning.data.unlabelled import unlabelled
from tests.helpers import photo_folders

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA", "16-bit", "rotated", "CMYK"])
def test_every_form_of_a_picture_gives_the_same_pixels(mode):
    path, exif = "p.TIF" if mode == "CMYK" else "p.PNG", Image.Exif()
    if mode == "16-bit":
        image = Image.fromarray(GREY.astype(np.uint16) * 257)
    elif mode == "rotated":
        image, exif[0x0112] = Image.fromarray(np.rot90(GREY)), 6
    else:
        image = Image.fromarray(GREY).convert(mode)
    image.save(path, exif=exif)
    assert (read_photo(path, (4, 6), 3) == GREY[..., None]).all()


def test_what_is_transparent_is_white():
    Image.new("RGBA", (5, 5), (9, 0, 0, 0)).save("p.png")
    assert (read_photo("p.png", (2, 2), 3) == 255).all()


def test_strays_are_ignored_and_streaming_gives_the_same_batches():
    photo_folders("photos", ["cafe\u0301 noir", "train"])
    for stray in (".DS_Store", "train/._0.JPG", "train/Thumbs.db", "notes.txt", "__MACOSX/a.jpg", ".git/b.png"):
        (path := Path("photos", stray)).parent.mkdir(exist_ok=True)
        path.write_bytes(b"stray")
    held, streamed = (ImageFolders("photos", 8, memory_gb=limit) for limit in (1, 0))
    assert held.target_names == ["caf\u00e9 noir", "train"]
    assert len(held.content.targets) == 40
    assert not isinstance(streamed.content.inputs, torch.Tensor)
    assert torch.equal(next(iter(held.test_dataloader()))[0], next(iter(streamed.test_dataloader()))[0])


def test_split_folders_share_one_numbering_of_classes():
    photo_folders("photos/Train", ["a", "b"])
    photo_folders("photos/test", ["b"])
    data = ImageFolders("photos", 8)
    assert data.content.targets[data.rows["test"]].tolist() == [1] * 20
    photo_folders("photos/valid", ["c"])
    with pytest.raises(HumbleError, match="class 'c'"):
        ImageFolders("photos").setup("fit")


@pytest.mark.parametrize("memory_gb", [1, 0])
def test_an_unreadable_image_stops_training_and_is_a_problem_row_in_prediction(memory_gb):
    photo_folders("photos", ["a", "b"])
    (broken := Path("photos/b/3.JPG")).write_bytes(broken.read_bytes()[:-40])
    with pytest.raises(HumbleError, match=r"b/3\.JPG \("):
        ImageFolders("photos", memory_gb=memory_gb).setup("fit")
    (batch,) = unlabelled("photos/b", {"kind": "images", "size": [8, 8], "channels": 3})
    assert [name for name, problem in zip(batch["name"], batch["problem"], strict=True) if problem] == ["3.JPG"]


def test_damaged_tags_do_not_hide_sound_pixels():
    turned = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    Image.fromarray(np.rot90(GREY)).save("turned.png", exif=tags)
    Image.fromarray(GREY).save("garbled.png", exif=b"Exif\0\0garbled")
    for path in ("turned.png", "garbled.png"):
        assert (read_photo(path, (4, 6), 1)[..., 0] == GREY).all()


@pytest.mark.parametrize("ending", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation, ending):
    tags = Image.Exif()
    tags[0x0112] = orientation
    Image.fromarray(GREY).save(f"p.{ending}", exif=tags, lossless=True)
    with Image.open(f"p.{ending}") as image:
        expected = np.asarray(ImageOps.exif_transpose(image).convert("L"))
    assert (read_photo(f"p.{ending}", expected.shape, 1)[..., 0] == expected).all()


def test_eight_bit_values_in_a_sixteen_bit_file_are_named_or_scaled_as_told():
    for name in "ab":
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(GREY.astype(np.uint16)).save(f"photos/{name}/p.tif")
    with pytest.raises(HumbleError, match="only 8-bit values"):
        ImageFolders("photos").read()
    content = ImageFolders("photos", [4, 6], channels=1, white=255).content
    (batch,) = unlabelled("photos/a", content.input_format)
    assert content.inputs[0, ..., 0].tolist() == (batch["input"][0, 0] * 255).round().tolist() == GREY.tolist()


def test_a_photo_of_200_megapixels_is_told_the_limit():
    Path("p.pgm").write_bytes(b"P5 16320 12240 255\n")
    assert "limit of 178,956,970 pixels" in read_photos(["p.pgm"], (8, 8), 1)[1][0]


@pytest.mark.parametrize(
    ("train", "test"), [("training_set", "test_set"), ("TrainData", "seg-test"), ("train2017", "test2017")]
)
def test_split_folders_under_other_names(train, test):
    for split in (train, test):
        photo_folders(f"photos/{split}", ["cats", "dogs"], 3)
    content = ImageFolders("photos", 8).content
    assert (content.names, content.parts.keys()) == (["cats", "dogs"], {"train", "test"})


@pytest.mark.parametrize("classes", [["old/cats", "old/dogs", "new/cats"], ["train", "test"]])
def test_folders_that_may_be_splits_get_a_question(classes):
    photo_folders("photos", classes, 2)
    if len(classes) == 3:
        photo_folders("photos/new", ["dogs"], 2)
    with pytest.raises(HumbleError, match="top_is_class"):
        ImageFolders("photos").read()
    assert len(ImageFolders("photos", top_is_class=True).target_names) == 2


@pytest.mark.parametrize(("link", "target"), [("a/latest", "a"), ("a/up", "."), ("self", "."), ("a/again", "a/more")])
def test_a_link_that_loops_or_repeats_adds_no_rows(link, target):
    photo_folders("photos", ["a", "b", "a/more"], 2)
    Path("photos", link).symlink_to(Path("photos", target).resolve())
    assert ImageFolders("photos", 8).content.targets.tolist() == [0, 0, 0, 0, 1, 1]


def test_a_link_into_another_class_is_named():
    photo_folders("photos", ["a", "b"], 2)
    Path("photos/a/other").symlink_to("../b")
    with pytest.raises(HumbleError, match="are one folder"):
        ImageFolders("photos").read()
