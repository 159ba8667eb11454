import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from humble_lightning import (
    PGD,
    SWAG,
    BaselineCNN,
    DeepEnsemble,
    EvidentialCNN,
    HumbleError,
    Laplace,
    MCDropout,
    MultiHeadCNN,
    Variational,
    VariationalCNN,
    export_onnx,
    load_predictor,
)
from humble_lightning.deployment.predictor_file import build_module
from tests.cli.commands import humble, newest, summary
from tests.helpers import Data, fit_and_test, monitor, photo_folders, read_csv, same_weights, trainer

MEAN = [0.2, 0.4, 0.6]
STD = [0.5, 0.25, 0.125]
FIRST = "backbone.network.conv1.0.weight"
SMALL = {"num_classes": 3, "backbone": "net", "min_size": 16, "hidden": 0}


def publish(name="test_resnet", folder="net", **arguments):
    """Saves a network as the hub would have it, and returns it."""
    network = timm.create_model(name, num_classes=7, **arguments).eval()
    for weight in network.parameters():
        weight.data += 0.02 * torch.randn_like(weight)  # so that no constant equals a new network's
    pretraining = network.pretrained_cfg | {"mean": MEAN, "std": STD, "input_size": [3, 32, 32]}
    config = {"architecture": name, "num_classes": 7, "model_args": arguments, "pretrained_cfg": pretraining}
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), Path(folder, "model.safetensors"))
    return network


def change_config(**changes):
    path = Path("net/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def images():
    return Data(test_rows=40, shape=(3, 8, 8))


def distance(weight, network):
    return float((weight - network.conv1[0].weight.detach()).abs().max())


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """What was asked of the hub, which answers from the folder ``hub``."""
    asked = []

    def download(repository, name):
        asked.append((repository, name))
        return str(Path("hub", name).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "seen"),
    [
        ("test_resnet", {}, (3, 8, 12), (16, 24)),
        ("test_resnet", {"act_layer": "gelu"}, (1, 20, 40), (20, 40)),
        ("test_vit", {"img_size": 32, "depth": 1}, (3, 8, 12), (32, 32)),
        ("test_vit", {"depth": 1, "img_size": 32}, (1, 50, 40), (32, 32)),
        ("test_convnext", {}, (3, 32, 32), (32, 32)),
    ],
)
def test_features_are_timms_own_for_resized_and_normalised_pixels(name, arguments, shape, seen):
    network = publish(name, **arguments)
    module = BaselineCNN(in_channels=shape[0], **SMALL).eval()
    module.load_pretrained()
    pixels = torch.rand(2, *shape)
    resized = F.interpolate(pixels.expand(-1, 3, -1, -1), seen, mode="bilinear", antialias=True)
    normalised = (resized - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    expected = network.forward_head(network.forward_features(normalised), pre_logits=True)
    torch.testing.assert_close(module.features(pixels), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [BaselineCNN, VariationalCNN, MultiHeadCNN, EvidentialCNN])
def test_a_reset_renews_the_head_only(kind):
    publish()
    module = kind(**SMALL)
    module.load_pretrained()
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    module.reset_parameters()
    changed = {name for name, weight in module.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if name.startswith("head.") and not name.endswith("_log_std")}


CASES = {
    "dropout": lambda: (BaselineCNN, [MCDropout(3)]),
    "laplace": lambda: (BaselineCNN, [Laplace(3, prior_precision=1.0)]),
    "swag": lambda: (BaselineCNN, [SWAG(2)]),
    "ensemble": lambda: (BaselineCNN, [DeepEnsemble(2)]),
    "variational module": lambda: (VariationalCNN, []),
    "multi-head": lambda: (MultiHeadCNN, []),
    "evidential": lambda: (EvidentialCNN, []),
    "variational callback": lambda: (BaselineCNN, [Variational(["head", "backbone.network.layer4"], samples=3)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_method_starts_from_the_weights_and_deploys_without_the_folder(case):
    network = publish()
    kind, methods = CASES[case]()
    module = kind(lr=1e-4, **SMALL)
    watch = monitor(attacks=[PGD(0.1, 1, rows=8)])
    fit_and_test(*methods, module=module, data=images(), watch=watch, max_epochs=2)
    shape = network.conv1[0].weight.shape
    firsts = [weight for weight in watch.predictor.draws.all_weights() if weight.shape == shape]
    assert len(firsts) >= 1 + (case == "ensemble")
    assert all(0 < distance(weight, network) < 0.005 for weight in firsts)

    shutil.rmtree("net")
    pixels = torch.rand(5, 3, 8, 8)
    predictor = load_predictor(watch.folder / "predictor.pt")
    torch.testing.assert_close(predictor(pixels).probs, watch.predictor(pixels).probs)
    export_onnx(predictor, "p.onnx")
    (probs,) = onnxruntime.InferenceSession("p.onnx").run(["probs"], {"input": pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(probs), predictor(pixels).probs, atol=1e-4, rtol=0)


def test_a_transformer_at_another_size_is_what_timm_makes_of_it():
    network = publish("test_vit", img_size=32, depth=1)
    network.set_input_size(48)
    module = BaselineCNN(fixed_size=48, **SMALL).eval()
    module.load_pretrained()
    pixels = torch.rand(2, 3, 48, 48)
    normalised = (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    expected = network.forward_head(network.forward_features(normalised), pre_logits=True)
    torch.testing.assert_close(module.features(pixels), expected)
    with pytest.raises(HumbleError, match="Set min_size"):
        BaselineCNN(backbone="timm/resnet18.a1_in1k", fixed_size=48)


@pytest.mark.slow
def test_a_transformer_exports_for_grey_images_that_it_shrinks():
    publish("test_vit", img_size=32, depth=1)
    module = BaselineCNN(in_channels=1, **SMALL)
    watch, _ = fit_and_test(MCDropout(2), module=module, data=Data(shape=(1, 40, 50)), max_epochs=1)
    pixels = torch.rand(5, 1, 40, 50)
    export_onnx(watch.predictor, "p.onnx")
    (probs,) = onnxruntime.InferenceSession("p.onnx").run(["probs"], {"input": pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(probs), watch.predictor(pixels).probs, atol=1e-4, rtol=0)


def test_only_a_new_fit_downloads(downloads):
    network = publish(folder="hub")
    network.reset_classifier(1000)
    save_file(network.state_dict(), "hub/model.safetensors")
    settings = SMALL | {"backbone": "timm/test_resnet.r160_in1k", "lr": 1e-4}
    module = build_module({"name": "BaselineCNN", "arguments": settings})
    assert not downloads
    run = trainer(max_steps=1)
    run.fit(module, datamodule=images())
    run.save_checkpoint("a.ckpt")
    assert distance(module.state_dict()[FIRST], network) < 0.001

    reopened = BaselineCNN.load_from_checkpoint("a.ckpt")
    reopened.load_pretrained()
    assert same_weights(reopened, module)
    trainer(max_steps=2).fit(BaselineCNN(**settings), datamodule=images(), ckpt_path="a.ckpt")
    assert downloads == [("timm/test_resnet.r160_in1k", "model.safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "--config variational", "--optimizer SGD --optimizer.lr 0.01"])
@pytest.mark.filterwarnings("ignore:--optimizer overrides")
def test_the_shipped_config_tests_resumes_and_predicts_without_the_folder(extra):
    network = publish()
    photo_folders("photos", ["red", "green", "blue"], 40)
    data = "--config folders --data.path photos --data.image_size 16 --data.shift 1 --data.batch_size 16"
    humble(f"fit {data} --config pretrained {extra} --model.backbone net --model.min_size 32 --trainer.max_epochs 8")
    checkpoint = newest("*.ckpt")
    assert distance(torch.load(checkpoint)["state_dict"][FIRST], network) < 0.1
    shutil.rmtree("net")
    humble(f"test --ckpt_path {checkpoint}")
    assert summary()["conditions"]["clean"]["metrics"]["accuracy"]["value"] > 0.8
    humble(f"predict --predictor {newest('predictor.pt')} --inputs photos/red")
    assert len(read_csv("predictions.csv")) == 40
    humble(f"fit --ckpt_path {checkpoint} --trainer.max_epochs 9")


@pytest.mark.parametrize(
    ("backbone", "cause"),
    [
        ("resnet18", "a hub name such as"),
        ("someone/resnet18", "into a folder first"),
        ("timm/resnet18", "It has timm/resnet18.a1_in1k"),
        ("timm/nothing.at_all", "has no pretrained"),
        (".", "has no config.json"),
    ],
)
def test_a_bad_name_is_refused(backbone, cause):
    with pytest.raises(HumbleError, match=cause):
        BaselineCNN(backbone=backbone)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "hf-hub:timm/resnet18.a1_in1k"}, "does not have"),
        ({"model_args": {"checkpoint_path": "weights"}}, "no backbone may"),
        ({"model_args": {"act_layer": "a.b"}}, "no backbone may"),
        ({"model_args": {"nonsense": 1}}, "Cannot build"),
        ({"pretrained_cfg": {}}, "not the config of a timm model"),
        ({"architecture": "test_efficientnet"}, "is no test_efficientnet"),
    ],
)
def test_a_bad_config_is_refused(changes, cause):
    publish()
    change_config(**changes)
    with pytest.raises(HumbleError, match=cause):
        BaselineCNN(**SMALL).load_pretrained()


def test_a_file_can_name_no_other_repository(downloads):
    publish()
    arguments = BaselineCNN(**SMALL).blueprint()["arguments"]
    layout = arguments["layout"] | {"source": "someone/net"}
    with pytest.raises(HumbleError, match="does not exist"):
        BaselineCNN(backbone="someone/net", layout=layout).load_pretrained()
    with pytest.raises(HumbleError, match="no backbone may"):
        BaselineCNN(backbone="someone/net", layout=layout | {"arguments": {"pretrained": True}})
    assert not downloads


def test_missing_parts_are_named(monkeypatch):
    publish()
    with pytest.raises(HumbleError, match="grey images or 3 channels"):
        BaselineCNN(in_channels=2, **SMALL)
    with pytest.raises(HumbleError, match="Cannot download"):
        BaselineCNN(backbone="timm/test_resnet.r160_in1k").load_pretrained()
    Path("net/model.safetensors").write_bytes(b"half a download")
    with pytest.raises(HumbleError, match="damaged"):
        BaselineCNN(**SMALL).load_pretrained()
    Path("net/model.safetensors").rename("net/pytorch_model.bin")
    with pytest.raises(HumbleError, match="has no model.safetensors"):
        BaselineCNN(**SMALL)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(HumbleError, match=r"humble-lightning\[pretrained\]"):
        BaselineCNN(backbone="timm/resnet18.a1_in1k")
