import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from humble_lightning import Conformal, HumbleError
from humble_lightning.calibration.conformal import conformal_quantile
from humble_lightning.calibration.gate import deferral_threshold
from humble_lightning.calibration.temperature import fit_temperature
from humble_lightning.core.aims import Aims
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor
from humble_lightning.evaluation.calibrating import calibrate, fit_mixture
from humble_lightning.tasks.classification import Classification
from humble_lightning.tasks.regression import Regression


def sample(rows, factor=1.0, spread=3.0):
    """Logits that are calibrated when ``factor`` is 1."""
    logits = spread * torch.randn(rows, 4)
    return factor * logits, torch.multinomial(logits.softmax(1), 1)[:, 0]


def fitted(outputs, target, task=None, gate=None):
    predictor = Predictor(NetworkDraws(Network.of(nn.Identity())), task or Classification(), aims=gate)
    fit_mixture(predictor, predictor.task.mix(outputs[None], {}, None) | {"target": target})
    return predictor


@pytest.mark.slow
@given(st.lists(st.integers(0, 20), min_size=1, max_size=60), st.floats(0.01, 0.99))
def test_the_gate_defers_as_much_as_ties_allow_and_never_more(values, deferral):
    scores = torch.tensor(values, dtype=torch.float32)
    allowed = [n for n in (int((scores > value).sum()) for value in values) if n <= deferral * len(values) + 1e-9]
    assert (scores > deferral_threshold(scores, deferral)).sum() == max(allowed)


def test_the_gate_is_the_75th_percentile_and_reports_what_it_achieved():
    scores = torch.rand(2000)
    assert torch.equal(scores > deferral_threshold(scores, 0.25), scores > np.percentile(scores, 75))
    outcome = fitted(torch.ones(100, 4), torch.zeros(100, dtype=torch.long)).info["calibration"]
    assert outcome["deferral_achieved"] == 0
    assert "defers 0.0%" in outcome["notes"][0]


def test_bad_gates_are_refused():
    with pytest.raises(HumbleError, match="write 0.25"):
        Aims(deferral=25)
    with pytest.raises(HumbleError, match="not both"):
        Aims(0.1, 0.02)


@pytest.mark.parametrize("factor", [0.2, 1, 5])
def test_temperature_recovers_the_factor(factor):
    logits, target = sample(20_000, factor)
    temperature, _ = fit_temperature(logits.log_softmax(1), target)
    assert temperature == pytest.approx(factor, rel=0.05)
    assert F.cross_entropy(logits.double() / temperature, target) <= F.cross_entropy(logits.double(), target)


@pytest.mark.parametrize(
    ("rows", "pick", "reason"), [(50, "argmax", "right"), (50, "argmin", "wrong"), (5, "argmax", "at least")]
)
def test_temperature_stays_at_one_where_the_data_cannot_tell(rows, pick, reason):
    logits = torch.randn(rows, 4)
    predictor = fitted(logits, getattr(logits, pick)(1), Classification(temperature=1.0))
    assert predictor.task.temperature == 1
    assert reason in predictor.info["calibration"]["notes"][0]


def test_conformal_with_8_and_9_rows():
    logits, target = sample(9)
    few = fitted(logits[:8], target[:8], Classification(conformal=Conformal(0.9)))
    assert few(torch.randn(5, 4)).label_set.all()
    assert "at least 9" in few.info["calibration"]["notes"][0]
    enough = fitted(logits, target, Classification(conformal=Conformal(0.9)))
    assert enough.task.set_thresholds == F.cross_entropy(logits, target, reduction="none").max()


def test_the_quantile_of_very_many_scores_is_exact():
    rows = 2**24 + 9
    assert conformal_quantile(torch.arange(rows, dtype=torch.float64), 0.9) == math.ceil((rows + 1) * 0.9) - 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lac", "aps"])
@pytest.mark.parametrize(("rows", "temperature"), [(5, None), (19, None), (120, 1.0), (500, 1.0)])
def test_sets_cover_in_simulation(method, rows, temperature):
    logits, target = sample(2000, 3)
    shares = []
    for _ in range(60):
        predictor = fitted(*sample(rows, 3), Classification(conformal=Conformal(0.9, method), temperature=temperature))
        shares.append(float(predictor(logits).label_set.gather(1, target[:, None]).double().mean()))
    assert np.mean(shares) >= 0.9 - 2.5 * np.std(shares) / 60**0.5 - 0.015
    assert method == "aps" or rows < 19 or np.mean(shares) < 0.94


def test_sets_cover_a_rare_class_when_asked():
    def skewed(rows):
        logits = torch.randn(rows, 4) + torch.tensor([2.0, 2, 2, -0.5])
        return logits, torch.multinomial(logits.softmax(1), 1)[:, 0]

    logits, target = skewed(40_000)
    rare = {
        per_class: fitted(*skewed(20_000), Classification(conformal=Conformal(per_class=per_class)))(logits)
        .label_set[target == 3, 3]
        .double()
        .mean()
        for per_class in (False, True)
    }
    assert rare[False] < 0.6
    assert rare[True] == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_sets_equal_mapies(method):
    from mapie.classification import SplitConformalClassifier
    from sklearn.linear_model import LogisticRegression

    (x, y), (x_cal, y_cal), (x_new, _) = (sample(rows, spread=1.5) for rows in (500, 999, 400))
    model = LogisticRegression().fit(x.double(), y)
    theirs = SplitConformalClassifier(model, 0.9, method, prefit=True).conformalize(
        x_cal.double().numpy(), y_cal.numpy()
    )
    expected = torch.from_numpy(theirs.predict_set(x_new.double().numpy())[1][:, :, 0])
    logits = [torch.from_numpy(model.predict_log_proba(part.double())).float() for part in (x_cal, x_new)]
    ours = fitted(logits[0], y_cal, Classification(conformal=Conformal(0.9, method)))(logits[1]).label_set
    # MAPIE's APS randomises its calibration scores and then adds one label, so only LAC can agree row by row.
    assert (ours == expected).double().mean() > (0.995 if method == "lac" else 0.85)
    assert ours.sum() <= 1.05 * expected.sum()


def test_aps_sets_follow_their_definition():
    def mass_down_to_each_class(logits):
        probs = logits.double().softmax(1)
        return (probs[:, None] * (probs[:, None] >= probs[:, :, None])).sum(2)

    (logits, target), (new, _) = sample(199, spread=1), sample(300, spread=1)
    threshold = mass_down_to_each_class(logits)[range(199), target].sort().values[159]
    ours = fitted(logits, target, Classification(conformal=Conformal(0.8, "aps")))(new).label_set
    assert torch.equal(ours, mass_down_to_each_class(new) <= threshold)


def test_intervals_cover_with_skewed_noise_and_a_fitted_variance():
    shares, fresh = [], torch.empty(5000, 1).exponential_()
    for _ in range(80):
        answer = fitted(torch.zeros(80, 1), torch.empty(80, 1).exponential_(), Regression("mean"))(torch.zeros(5000, 1))
        shares.append(float(((answer.lower <= fresh) & (fresh <= answer.upper)).double().mean()))
    assert 0.89 < np.mean(shares) < 0.93


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [None, 1.0])
def test_the_risk_guarantee_holds_in_simulation_and_still_answers(temperature):
    logits, _ = sample(20_000, spread=4)
    error = 1 - logits.softmax(1).amax(1)
    broken, answered = 0, []
    for _ in range(100):
        predictor = fitted(*sample(1500, 2, 4), Classification(temperature=temperature), Aims(max_risk=0.05))
        kept = ~predictor(2 * logits).deferred
        broken += bool(error[kept].mean() > 0.05)
        answered.append(float(kept.double().mean()))
    best = ((error.sort().values.cumsum(0) / torch.arange(1, 20_001)) <= 0.05).double().mean()
    assert broken <= 5
    assert np.mean(answered) > 0.75 * best


def test_too_few_rows_for_a_guarantee_defer_everything_and_say_so():
    logits = 9 * torch.randn(60, 4)
    predictor = calibrate(nn.Identity(), [(logits, logits.argmax(1))], max_risk=0.02)
    assert predictor(logits).deferred.all()
    assert "too small" in predictor.info["calibration"]["notes"][0]
    assert not predictor.info["calibration"]["guaranteed"]


def test_every_aps_set_holds_the_top_class():
    logits = 8 * torch.randn(500, 4)
    answer = calibrate(nn.Identity(), [(logits, logits.argmax(1))], conformal=Conformal(0.8, "aps"))(logits)
    assert answer.label_set[range(500), logits.argmax(1)].all()
    assert (answer.label_set[answer.score.argsort()[:50]].sum(1) == 1).all()
