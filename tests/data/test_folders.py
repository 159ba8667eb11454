from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from humble_lightning import HumbleError, ImageFolders
from humble_lightning.data.photos import read_photo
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


def test_renamed_photos_would_redraw_the_split_and_are_refused():
    photo_folders("photos", ["a", "b"])
    state = ImageFolders("photos", 8).state_dict()
    ImageFolders(Path("photos").resolve(), 8).load_state_dict(state)
    Path("photos/a/0.JPG").rename("photos/a/z.JPG")
    with pytest.raises(HumbleError, match="training rows could land"):
        ImageFolders("photos", 8).load_state_dict(state)
