import pytest
import torch

from humble_lightning import PGD, HumbleError, TransferPGD
from humble_lightning.report.comparison import check_same_data, differences, influence_of, paired_interval
from humble_lightning.report.tables import sections
from tests.helpers import Project, blobs, mlp, trained
from tests.report.runs import run_test


def results(net, name, attacks=(), data=5, **about):
    watch = run_test(Project(net), blobs(200, 2), blobs(400, data, noise=0.4), name=name, attacks=attacks)
    watch.results[0].summary |= about
    return watch.results[0]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "rate"), [(1000, 0.2), (200, 0.01)])
def test_the_paired_interval_of_risk_covers_and_beats_an_unpaired_one(rows, rate):
    covered, widths = 0, []
    for _ in range(2000):
        hardness = torch.rand(rows)
        sides = [
            [influence_of({"wrong": hardness < share, "deferred": torch.rand(rows) < 0.1}, "risk")]
            for share in (rate, 1.1 * rate)
        ]
        _, low, high = paired_interval(*sides, 0.05, True)
        covered += low <= -0.1 * rate <= high
        widths.append(high - low)
    assert covered >= 0.94 * 2000
    assert rate < 0.1 or max(widths) < 0.6 * 2 * 1.96 * (2 * rate * (1 - rate) / rows) ** 0.5


@pytest.mark.slow
def test_verdicts_speak_of_methods_only_with_several_seeds():
    good = [results(trained(seed=seed), "good", recipe="a", seed=seed) for seed in range(3)]
    bad = [results(mlp(), "bad", recipe="b", seed=seed) for seed in range(6)]

    def verdict(runs):
        return differences(sections(runs)[0])[0].verdict

    assert verdict([good[0], bad[0]]) == "good is lower, for these checkpoints"
    assert verdict(good + bad) == "good (3 seeds) is lower, over seeds"
    assert verdict([good[0], good[0]]) == "within noise"


@pytest.mark.slow
def test_other_data_is_refused_and_other_threats_stand_apart():
    net = trained()
    with pytest.raises(HumbleError, match="different rows"):
        check_same_data([results(net, "a"), results(net, "b", data=6)])
    attacks = [PGD(0.1, 2), PGD(0.2, 2), TransferPGD(trained(seed=1), 0.1, 2), TransferPGD(trained(seed=2), 0.1, 2)]
    runs = [results(net, str(number), [attack]) for number, attack in enumerate(attacks)]
    assert [len(section.runs) for section in sections(runs)] == [4, 1, 1, 1, 1]
