import json

import pytest
import torch
from scipy.stats import binom
from torch import nn

from benchmarks.promises import Clinic, sample
from humble_lightning import DriftAlarm, HumbleError, calibrate


def logits(rows, seed, sharpness=3.0):
    return sharpness * torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))


def gate(inputs):
    return calibrate(nn.Identity(), [(inputs, inputs.argmax(1))])


def rows_until_raised(predictor, stream, size=10):
    alarm = DriftAlarm(predictor)
    for batch in stream.split(size):
        alarm.update(predictor(batch))
        if alarm.raised:
            return alarm.rows
    return None


def test_one_constant_value_raises_nothing():
    predictor = gate(torch.ones(50, 4))
    alarm = DriftAlarm(predictor)
    alarm.update(predictor(torch.ones(10, 4)))
    assert (alarm.raised, alarm.p_value) == (False, 1)


@pytest.mark.parametrize("appears", [True, False])
def test_a_class_that_appears_or_vanishes_is_drift(appears):
    everything = logits(4000, 0)
    without = everything[everything.argmax(1) != 3][1000:]
    before, after = (without, everything[:1000]) if appears else (everything[:1000], without)
    assert rows_until_raised(gate(before), after) < 300


def test_a_late_change_is_found_and_named_in_constant_memory():
    predictor = gate(logits(2000, 0))
    alarm = DriftAlarm(predictor)
    size = len(json.dumps(alarm.state_dict()["log_wealth"]).split())
    alarm.update(predictor(logits(20_000, 1)))
    assert not alarm.raised
    alarm.update(predictor(logits(150, 2, sharpness=1.0)))
    assert alarm.raised
    assert alarm.cause.endswith("is higher")
    assert len(json.dumps(alarm.state_dict()["log_wealth"]).split()) == size


@pytest.mark.parametrize("reference", [50, pytest.param(2000, marks=pytest.mark.slow)])
def test_false_alarms_stay_within_their_rate(reference):
    raised = 0
    for seed in range(60):
        predictor = gate(logits(reference, seed))
        alarm = DriftAlarm(predictor, false_alarms=0.1)
        alarm.update(predictor(logits(1000, 1000 + seed)))
        raised += alarm.raised
    assert raised <= binom.ppf(0.9, 60, 0.1)


@pytest.mark.parametrize("named", [True, False])
def test_rows_of_one_group_raise_no_false_alarm_and_a_change_still_does(named):
    predictor = calibrate(nn.Identity(), [sample(Clinic(500, 20), 0)], groups=2)
    alarm = DriftAlarm(predictor)
    for seed in range(1, 6):
        inputs, _, patient = sample(Clinic(100, 20), seed)
        alarm.update(predictor(inputs), groups=patient if named else None)
    assert not alarm.raised
    alarm.update(predictor(inputs / 4), groups=patient if named else None)
    assert alarm.raised


def test_it_goes_on_after_a_reload_and_in_any_batches():
    predictor = gate(logits(500, 0))
    stream = torch.cat([logits(100, 1), logits(100, 2, sharpness=1.5)])
    whole = DriftAlarm(predictor)
    whole.update(predictor(stream))
    state = DriftAlarm(predictor).state_dict()
    for batch in stream.split(7):
        alarm = DriftAlarm(predictor)
        alarm.load_state_dict(json.loads(json.dumps(state)))
        alarm.update(predictor(batch))
        state = alarm.state_dict()
    assert alarm.p_value == pytest.approx(whole.p_value)
    assert whole.p_value < 0.5
    with pytest.raises(HumbleError, match="another calibration"):
        DriftAlarm(gate(logits(500, 1))).load_state_dict(state)


def test_outputs_that_are_not_finite_are_drift():
    assert rows_until_raised(gate(logits(500, 0)), torch.full((100, 4), torch.nan)) <= 30
