import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from humble_lightning import HumbleError
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor
from humble_lightning.tasks.classification import Classification
from humble_lightning.tasks.regression import Regression
from tests.helpers import blobs, gated, mlp, trained


def decide(task, outputs):
    mixture = task.mix(outputs, {}, None)
    score = task.score(task.scores[0], mixture)
    return task.predict(mixture, score, score > math.inf)


def test_scores_and_the_split_match_scipy():
    task, logits = Classification(), 2 * torch.randn(7, 20, 4)
    probs, mixture = logits.double().softmax(2).numpy(), task.mix(logits, {}, "variance")
    total, aleatoric = stats.entropy(probs.mean(0), axis=1), stats.entropy(probs, axis=2).mean(0)
    expected = {
        "confidence": 1 - probs.mean(0).max(1),
        "entropy": total,
        "variance": probs.var(0, ddof=1).max(1),
        "mutual_information": total - aleatoric,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(task.score(name, mixture), values, atol=1e-5)
    np.testing.assert_allclose(mixture["aleatoric"], aleatoric, atol=1e-5)


@given(
    st.sampled_from([1.0, 1000.0]), st.sampled_from([torch.float16, torch.bfloat16, torch.float32]), st.integers(2, 9)
)
def test_identical_draws_have_no_mutual_information(scale, dtype, draws):
    answer = decide(Classification(), (scale * torch.randn(1, 30, 5)).to(dtype).expand(draws, -1, -1))
    assert answer.aleatoric.isfinite().all()
    assert (answer.epistemic == 0).all()


def test_one_draw_has_no_epistemic_part_and_no_disagreement_score():
    assert decide(Classification(), torch.randn(1, 3, 4)).epistemic.isnan().all()
    with pytest.raises(HumbleError, match="only one"):
        Predictor(NetworkDraws(Network.of(mlp())), Classification(), score="variance")


def test_one_logit_means_two_classes():
    logits = torch.randn(1, 6)
    torch.testing.assert_close(decide(Classification(), logits).probs[:, 1], logits[0].sigmoid())


def test_logits_within_the_unit_interval_are_still_logits():
    logits = torch.rand(1, 6, 3)
    torch.testing.assert_close(decide(Classification(), logits).probs, logits[0].softmax(1))


def test_outputs_that_contradict_their_declaration_are_refused():
    with pytest.raises(HumbleError, match='Set output="probs"'):
        gated(nn.Sequential(mlp(), nn.Softmax(1)))
    with pytest.raises(HumbleError, match="not probabilities"):
        gated(mlp(), task=Classification("probs"))
    with pytest.raises(HumbleError, match="negative"):
        decide(Regression("mean_var"), -torch.ones(1, 2, 2))


def test_a_nan_row_is_deferred_and_leaves_the_others_alone():
    predictor, (x, _) = gated(trained()), blobs(500, 5)
    before, spoilt = predictor(x), x.clone()
    spoilt[7, 0] = math.nan
    after, others = predictor(spoilt), torch.arange(500) != 7
    assert after.deferred[7]
    assert after.label[7] == -1
    assert torch.equal(after.score[others], before.score[others])
    assert torch.equal(predictor(x).score, before.score)


def test_regression_matches_a_hand_calculation():
    one = decide(Regression("mean_logvar"), torch.tensor([[[3.0, math.log(4)]]]))
    assert float(one.variance) == pytest.approx(4)
    assert one.epistemic.isnan().all()
    two = decide(Regression("mean_var"), torch.tensor([[[0.0, 1.0]], [[4.0, 3.0]]]))
    assert [float(part) for part in (two.mean, two.aleatoric, two.epistemic, two.variance)] == [2, 2, 4, 6]


def test_the_noise_of_a_mean_is_fitted_for_each_target():
    task, target = Regression("mean"), torch.randn(4000, 2) * torch.tensor([0.1, 30])
    task.tune(task.mix(torch.zeros(1, 4000, 2), {}, None), target)
    torch.testing.assert_close(task.noise, target.square().mean(0), rtol=1e-3, atol=0)
