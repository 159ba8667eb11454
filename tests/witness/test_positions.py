"""The ways in which steps score pixels, tokens and labels, and leave some out."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from humble_lightning import Adapter, HumbleError, evaluate
from tests.tasks.dense import Given, batches, drawn, hidden

bce = F.binary_cross_entropy_with_logits
PIXELS, CLASSES = drawn(0, 21, 3, 4, 4)
TOKENS, TAGS = drawn(0, 21, 5, 3, axis=2)
LABELS, ANSWERS = drawn(0, 21, 4, axis=None)
MASKS, INSIDE = drawn(0, 21, 2, 4, 4, axis=None)
REAL = hidden(torch.ones_like(TAGS), 0)
KNOWN = hidden(torch.ones_like(ANSWERS), 0)
PIXEL_NLL = F.cross_entropy(PIXELS, hidden(CLASSES, -100))
TOKEN_NLL = F.cross_entropy(TOKENS.mT, hidden(TAGS, -100))
LABEL_NLL = bce(LABELS[KNOWN == 1], ANSWERS[KNOWN == 1])
LATE = torch.cat([CLASSES[:7], hidden(CLASSES, 255)[7:]])


class Dice(nn.Module):
    def forward(self, logits, target):
        probs = logits.softmax(1)
        return 1 - 2 * (probs * target).sum() / (probs + target).sum()


def with_layer(layer):
    module = Given()
    module.layer = layer
    module.step = lambda outputs, target: layer(outputs, target)
    return module


def classes_last(z, y, keep):
    return F.cross_entropy(z.movedim(1, -1)[keep], y[keep])


#: The step, the batch, the task, and the NLL over what the step counts.
STEPS = {
    "loss module": (nn.CrossEntropyLoss(ignore_index=255), (PIXELS, hidden(CLASSES, 255)), "segmentation", PIXEL_NLL),
    "metric alone": (
        torchmetrics.JaccardIndex("multiclass", num_classes=3, ignore_index=255),
        (PIXELS, hidden(CLASSES, 255)),
        "segmentation",
        PIXEL_NLL,
    ),
    "compared with a label": (
        lambda z, y: classes_last(z, y, y != 255),
        (PIXELS, hidden(CLASSES, 255)),
        "segmentation",
        PIXEL_NLL,
    ),
    "that the first batch lacks": (
        lambda z, y: classes_last(z, y, y != 255),
        (PIXELS, LATE),
        "segmentation",
        F.cross_entropy(PIXELS, LATE, ignore_index=255),
    ),
    "bytes with a channel": (
        lambda z, y: F.cross_entropy(z, y[:, 0].long(), ignore_index=255),
        (PIXELS, hidden(CLASSES, 255).byte()[:, None]),
        "segmentation",
        PIXEL_NLL,
    ),
    "one-hot Dice": (
        Dice(),
        (PIXELS, F.one_hot(CLASSES).movedim(-1, 1).float()),
        "segmentation",
        F.cross_entropy(PIXELS, CLASSES),
    ),
    "no channel axis": (bce, (MASKS[:, 0], INSIDE[:, 0]), "segmentation", bce(MASKS[:, 0], INSIDE[:, 0])),
    "overlapping masks": (bce, (MASKS, INSIDE), "multilabel", bce(MASKS, INSIDE)),
    "flattened tokens": (
        lambda z, y: (F.cross_entropy(z.view(-1, 3), y.view(-1)), z.argmax(-1)[y != -100] == y[y != -100]),
        (TOKENS, hidden(TAGS, -100)),
        "tokens",
        TOKEN_NLL,
    ),
    "tokens under a mask": (
        lambda z, y, real: F.cross_entropy(z[real.bool()], y[real.bool()]),
        (TOKENS, TAGS * REAL, REAL),
        "tokens",
        TOKEN_NLL,
    ),
    "losses times a mask": (
        lambda z, y, real: (F.cross_entropy(z.mT, y, reduction="none") * real).sum() / real.sum(),
        (TOKENS, TAGS * REAL, REAL),
        "tokens",
        TOKEN_NLL,
    ),
    "labels with NaN": (
        lambda z, y: (bce(z, y.nan_to_num(), reduction="none") * y.isfinite()).mean(),
        (LABELS, hidden(ANSWERS, torch.nan)),
        "multilabel",
        LABEL_NLL,
    ),
    "labels with -1": (
        lambda z, y: bce(z, y.clamp(min=0), reduction="none").masked_fill(y < 0, 0).mean(),
        (LABELS, hidden(ANSWERS, -1)),
        "multilabel",
        LABEL_NLL,
    ),
    "labels with weights": (lambda z, y, w: bce(z, y, w), (LABELS, ANSWERS * KNOWN, KNOWN), "multilabel", LABEL_NLL),
    "positives weighed apart": (
        lambda z, y: (lambda losses: 3 * (losses * y).mean() + (losses * (1 - y)).mean())(bce(z, y, reduction="none")),
        (LABELS, ANSWERS),
        "multilabel",
        bce(LABELS, ANSWERS),
    ),
    "a recall beside the loss": (
        lambda z, y: (bce(z, y), (z[y == 1] > 0) == y[y == 1]),
        (LABELS, ANSWERS),
        "multilabel",
        bce(LABELS, ANSWERS),
    ),
    "one label in each row so far": (bce, (LABELS[:4], torch.eye(4)), "multilabel", bce(LABELS[:4], torch.eye(4))),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_task_and_what_counts_come_from_the_step(name):
    step, tensors, task, nll = STEPS[name]
    results = evaluate(with_layer(step) if isinstance(step, nn.Module) else Given(step), batches(*tensors))
    assert (results.summary["task"], results.summary["adapter"]["checked"]) == (task, True)
    assert results["clean/nll"] == pytest.approx(float(nll), rel=1e-5)


@pytest.mark.parametrize(
    ("tensors", "task"),
    [((PIXELS, CLASSES), "segmentation"), ((TOKENS, TAGS), "tokens"), ((LABELS, ANSWERS), "multilabel")],
)
def test_without_a_step_the_shapes_tell(tensors, task):
    results = evaluate(nn.Identity(), batches(*tensors))
    assert (results.summary["task"], results.summary["adapter"]["checked"]) == (task, False)


def test_a_mask_that_is_worked_out_gets_the_line_to_add():
    module = Given(lambda z, y, padding: F.cross_entropy(z[~padding], y[~padding]))
    loader = batches(TOKENS, TAGS * REAL, REAL == 0)
    with pytest.raises(HumbleError, match=r"Adapter\(mask=lambda batch") as raised:
        evaluate(module, loader)
    adapter = eval(str(raised.value).rpartition("adapter=")[2], {"Adapter": Adapter, "torch": torch})
    assert evaluate(module, loader, adapter=adapter)["clean/nll"] == pytest.approx(float(TOKEN_NLL))


@pytest.mark.parametrize("step", [lambda z, y: F.cross_entropy(2 * z, y), lambda z, y: F.cross_entropy(z.mT, y)])
def test_other_maps_than_the_networks_stop_the_run(step):
    with pytest.raises(HumbleError, match="adapter=Adapter"):
        evaluate(Given(step), batches(PIXELS, CLASSES))
