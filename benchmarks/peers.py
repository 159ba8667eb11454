"""Ours against the peers, on the published CNN and CIFAR-10. A ratio is the peer's time over ours."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, Cifar, Transformed, Users, hush, plain, predictor_of, tuned, without_tf32
from lightning.pytorch.profilers import SimpleProfiler
from timing import race, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import (
    NPZ,
    PGD,
    SWAG,
    BaselineCNN,
    Laplace,
    MCDropout,
    UncertaintyMonitor,
    VariationalCNN,
)
from humble_lightning.cli.runs import Run
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.union import unite
from humble_lightning.tasks.classification import Classification

JOBS = ("mc_dropout", "variational", "ensemble", "swag_prediction", "pgd", "laplace", "epoch", "members")
TRAINING_ROWS = 9600
LAYOUTS = {"as its users run it": plain, "given our network": tuned}
# Of one image: a forward pass, and a training step.
FORWARD_FLOP = 2 * (3 * 32 * 9 * 1024 + 32 * 64 * 9 * 256 + 64 * 128 * 9 * 64 + 2048 * 256 + 2560)
STEP_FLOP = 3 * FORWARD_FLOP - 2 * 3 * 32 * 9 * 1024


class Bench:
    def __init__(self, data, rounds, folder, device="cpu"):
        self.cifar = Cifar(data, device)
        self.rounds = rounds
        self.folder = Path(folder)
        self.device = device
        self.is_rehearsal = device == "sim"
        self.rows = {"cpu": 500, "sim": 16}.get(device, 2000)
        self.cifar.save_subset(self.folder / "subset.npz", 256 if self.is_rehearsal else TRAINING_ROWS, 500)
        self.test = self.cifar.batches("test", 0, self.rows)
        self.calibration = self.cifar.batches("test", 2000, 100)
        self.measured = {}
        self.rounding = 1e-5 if device == "cpu" else 1e-3  # the peers' convolutions use TF32
        side = 8192 if device == "cuda" else 2048
        square = torch.randn(side, side, device=device)
        self.rate = 2 * side**3 / min(race({"": lambda: square @ square}, 8)[""].times)
        print(
            f"{torch.get_num_threads()} threads, torch {torch.__version__}, matrix rate {self.rate / 1e9:.0f} GFLOP/s"
        )

    def data(self, **options):
        return NPZ(
            self.folder / "subset.npz", flip=True, shift=4, **{"validation": 0} | options, calibration_from="test"
        )

    @functools.cached_property
    def trained(self):
        """A short fit with SWAG, so that answers are worth comparing."""
        L.seed_everything(0)
        module = BaselineCNN()
        self.swag = SWAG(30, start=0.25 if self.is_rehearsal else 0.9)
        L.Trainer(max_epochs=1, callbacks=[self.swag], accelerator=self.device, **QUIET).fit(
            module, datamodule=self.data()
        )
        return module.to(self.device).eval()

    def run(self, key, title, contestants, flop, agrees, rounds=None):
        if key not in ("epoch", "members"):  # training uses TF32 on both sides
            contestants |= {name: without_tf32(run) for name, run in contestants.items() if "our network" in name}
        outcomes = self.measured[key] = race(contestants, rounds or self.rounds)
        show(title, outcomes)
        ours, *peers = outcomes.values()
        if flop:
            print(f"  ours takes {ours.seconds / (flop / self.rate):.2f} times the floor at the matrix rate")
        for name, peer in zip(list(outcomes)[1:], peers, strict=True):
            assert agrees(ours.answer, peer.answer) or self.is_rehearsal, f"{name} gives another answer"

    def probs(self, function):
        """Of the mean over draws, for all test rows."""

        @torch.no_grad()
        def predict():
            outputs = [function(x) for x, _ in self.test]
            if hasattr(outputs[0], "probs"):
                return torch.cat([output.probs for output in outputs])
            return torch.cat(
                [o.reshape(-1, len(x), 10).softmax(2).mean(0) for o, (x, _) in zip(outputs, self.test, strict=True)]
            )

        return predict

    def mc_dropout(self):
        from baal.bayesian.caching_utils import MCCachingModule
        from baal.bayesian.dropout import MCDropoutModule
        from torch_uncertainty.methods import mc_dropout

        def baal(net):
            cached = MCCachingModule(MCDropoutModule(net)).eval()
            return lambda x: torch.stack([cached(x) for _ in range(50)])

        contestants = {
            "ours, on the user's plain network": predictor_of(
                Users(plain(self.trained)), self.calibration, MCDropout(50)
            ),
            "one plain pass": plain(self.trained),
            "baal with its cache": baal(plain(self.trained)),
            "baal with its cache, given our network": baal(tuned(self.trained)),
            "torch-uncertainty": mc_dropout(plain(self.trained), 50, on_batch=False).eval(),
        }
        contestants = {name: self.probs(function) for name, function in contestants.items()}
        self.run(
            "dropout", f"MC dropout, 50 draws, {self.rows} images", contestants, self.rows * FORWARD_FLOP, within(0.01)
        )

    def variational(self):
        from torch_uncertainty.layers.bayesian import BayesLinear
        from torch_uncertainty.methods import StochasticModel

        def theirs(net):
            for index, layer in enumerate(net):
                if isinstance(layer, nn.Linear):
                    net[index] = bayes = BayesLinear(layer.in_features, layer.out_features)
                    for part in ("weight", "bias"):
                        getattr(bayes, f"{part}_mu").data.copy_(getattr(layer, part))
                        getattr(bayes, f"{part}_sigma").data.fill_(-5)
            return StochasticModel(net, 30).to(self.device).eval()

        module = VariationalCNN().to(self.device)
        module.load_state_dict(self.trained.state_dict(), strict=False)
        contestants = {"ours": self.probs(predictor_of(module, self.calibration))}
        contestants |= {
            f"torch-uncertainty, {name}": self.probs(theirs(make(self.trained))) for name, make in LAYOUTS.items()
        }
        flop = self.rows * (FORWARD_FLOP + 29 * 2 * 2048 * 256)
        self.run(
            "variational", f"Variational prediction, 30 draws, {self.rows} images", contestants, flop, within(0.02)
        )

    def ensemble(self):
        from torch_uncertainty.methods import deep_ensembles

        members = [self.trained, *(BaselineCNN().to(self.device) for _ in range(4))]
        base = Network.of(members[0])
        ours = Predictor(
            unite([NetworkDraws(base.with_state(member.state_dict())) for member in members]), Classification()
        )
        ours.draws.prepare(self.test[0][0])
        contestants = {"ours": self.probs(ours)}
        for name, make in LAYOUTS.items():
            contestants[f"torch-uncertainty, {name}"] = self.probs(deep_ensembles([make(m) for m in members]).eval())
        self.run(
            "ensemble",
            f"Ensemble prediction, 5 members, {self.rows} images",
            contestants,
            5 * self.rows * FORWARD_FLOP,
            within(self.rounding),
            rounds=3 * self.rounds,  # each is short
        )

    def swag_prediction(self):
        from torch_uncertainty.methods import SWAG as TheirSWAG

        def theirs(make):
            wrapper = TheirSWAG(make(self.trained), 0, 1, num_estimators=30)
            wrapper.samples, wrapper.fit = [make(draw) for draw in drawn], True
            return wrapper.eval()

        ours = predictor_of(self.trained, self.calibration, self.swag)
        stacked, drawn = ours.draws.arguments()["overrides"], [BaselineCNN().to(self.device) for _ in range(30)]
        for number, draw in enumerate(drawn):
            draw.load_state_dict({name: tensor[number] for name, tensor in stacked.items()}, strict=False)
        contestants = {"ours": self.probs(ours)}
        contestants |= {f"torch-uncertainty, {name}": self.probs(theirs(make)) for name, make in LAYOUTS.items()}
        self.run(
            "swag",
            f"SWAG prediction, 30 draws, {self.rows} images",
            contestants,
            30 * self.rows * FORWARD_FLOP,
            within(self.rounding),
        )

    def pgd(self):
        import foolbox
        import torchattacks

        (x, y), epsilon, judge = self.test[0], 1.54 / 255, tuned(self.trained)
        ours, attack = (
            predictor_of(self.trained, self.calibration),
            foolbox.attacks.LinfPGD(abs_stepsize=epsilon / 4, steps=40, random_start=False),
        )
        contestants = {"ours": lambda: PGD(epsilon, 40, epsilon / 4)(ours, x, y)}
        for name, make in LAYOUTS.items():
            net = make(self.trained)
            contestants[f"torchattacks, {name}"] = functools.partial(
                torchattacks.PGD(net, epsilon, epsilon / 4, 40, False), x, y
            )
            model = foolbox.PyTorchModel(net, (0, 1), device=self.device)
            contestants[f"foolbox, {name}"] = lambda model=model: attack(model, x, y, epsilons=epsilon)[1]

        def agrees(first, second):
            return abs(int((judge(first).argmax(1) != y).sum() - (judge(second).argmax(1) != y).sum())) <= 2

        self.run("pgd", f"PGD, 40 steps, {len(x)} images", contestants, 81 * len(x) * FORWARD_FLOP, agrees)

    def laplace(self):
        from laplace import Laplace as TheirLaplace

        training, module = self.cifar.batches("train", 0, 4000), self.trained

        def ours():
            method = Laplace(100, prior_precision=10.0)
            predictor = predictor_of(module, self.calibration, method, training=training)
            return self.probs(predictor)(), predictor.draws.noise

        def theirs(make):
            fitted = TheirLaplace(make(self.trained), "classification", "last_layer", "kron", prior_precision=10.0)
            fitted.fit(DataLoader(TensorDataset(*map(torch.cat, zip(*training, strict=True))), 250))
            return torch.cat(
                [fitted(x, pred_type="glm", link_approx="mc", n_samples=100) for x, _ in self.test]
            ), fitted

        @torch.no_grad()
        def agrees(own, peer):
            """In the logits' covariance too, which has no sampling noise."""
            x, noise = self.test[0][0][:20], own[1]
            variances = noise.variances(module.head[:-1](module.features(x)))
            covariance = noise.output_basis @ variances.diag_embed() @ noise.output_basis.T
            expected = peer[1]._glm_predictive_distribution(x)[1]
            error = float((covariance - expected).abs().max() / expected.abs().max())
            print(f"  covariances differ by {error:.1e} of the largest entry")
            return error < 0.01 and within(0.005)(own[0], peer[0])

        contestants = {"ours": ours} | {
            f"laplace-torch, {name}": functools.partial(theirs, make) for name, make in LAYOUTS.items()
        }
        title = f"Laplace: fit on 4,000 images, predict {self.rows}"
        self.run("laplace", title, contestants, (4000 + self.rows) * FORWARD_FLOP, agrees)

    def fit_ours(self, *configs):
        arguments = f"--config cifar10 --data NPZ --data.path {self.folder / 'subset.npz'} --data.calibration 100"
        arguments += f" --trainer.max_epochs 1 --trainer.default_root_dir {self.folder}"
        arguments += " --mixed_precision true"
        arguments += f" --trainer.accelerator {self.device} --trainer.devices 1"
        run = Run(
            "fit",
            [
                *arguments.split(),
                *configs,
                "--trainer.enable_progress_bar=false",
                "--trainer.enable_model_summary=false",
            ],
        )
        run.execute()
        return run.model

    def their_loader(self, workers):
        rows = self.cifar.content.parts["train"][: 256 if self.is_rehearsal else TRAINING_ROWS]
        photos = Transformed(self.cifar.content.inputs[rows].numpy(), self.cifar.content.targets[rows].tolist())
        # Forked, which spares the peer its imports, and leaves the fork server to our ensemble's workers.
        context = "fork" if workers else None
        return DataLoader(photos, 64, shuffle=True, num_workers=workers, multiprocessing_context=context)

    def fit_theirs(self, make, workers, members=1):
        from torch_uncertainty.methods import deep_ensembles
        from torch_uncertainty.routines import ClassificationRoutine
        from torch_uncertainty.transforms import RepeatTarget

        net = make() if members == 1 else deep_ensembles([make() for _ in range(members)])
        options = {"is_ensemble": True, "format_batch_fn": RepeatTarget(members)} if members > 1 else {}
        recipe = torch.optim.Adam(net.parameters(), 1e-3)
        routine = ClassificationRoutine(net.train(), 10, nn.CrossEntropyLoss(), optim_recipe=recipe, **options)
        L.Trainer(max_epochs=1, accelerator=self.device, limit_val_batches=0, **QUIET).fit(
            routine, self.their_loader(workers)
        )
        return net if members == 1 else net.core_models[0]

    def fit_loop(self):
        net = plain().to(self.device).train()
        optimizer = torch.optim.Adam(net.parameters(), 1e-3)
        for x, y in self.their_loader(0):
            optimizer.zero_grad()
            F.cross_entropy(net(x.to(self.device)), y.to(self.device)).backward()
            optimizer.step()
        return net

    @torch.no_grad()
    def learnt_alike(self, first, second):
        losses = [
            sum(F.cross_entropy(net.to(self.device).eval()(x), y) for x, y in self.test) / len(self.test)
            for net in (first, second)
        ]
        return abs(losses[0] - losses[1]) < 0.25 and max(losses) < 2

    def epoch(self):
        contestants = {"ours, through `humble fit`": self.fit_ours, "a straightforward loop": self.fit_loop}
        for workers in (0, 1):
            contestants[f"torch-uncertainty, {workers} workers"] = functools.partial(self.fit_theirs, plain, workers)
        contestants["torch-uncertainty, given our network"] = functools.partial(self.fit_theirs, tuned, 0)
        self.run(
            "epoch", f"An epoch of {TRAINING_ROWS} images", contestants, TRAINING_ROWS * STEP_FLOP, self.learnt_alike
        )

    def members(self):
        contestants = {"ours, through `humble fit`": functools.partial(self.fit_ours, "--config", "ensemble")}
        contestants |= {
            f"torch-uncertainty, {name}": functools.partial(self.fit_theirs, make, 0, 5)
            for name, make in LAYOUTS.items()
        }
        title = f"Training 5 members for an epoch of {TRAINING_ROWS} images"
        self.run("members", title, contestants, 5 * TRAINING_ROWS * STEP_FLOP, self.learnt_alike)

    def overhead(self):
        def fit(*callbacks):
            L.seed_everything(0)
            module, profiler = BaselineCNN(), SimpleProfiler()
            trainer = L.Trainer(
                max_epochs=1, callbacks=list(callbacks), profiler=profiler, accelerator=self.device, **QUIET
            )
            trainer.fit(module, datamodule=data)
            # The monitor also works inside the validation step, which it wraps.
            durations = profiler.recorded_durations.items()
            spent = [sum(times) for name, times in durations if "[Callback]humble" in name or "validation_step" in name]
            inside.setdefault(type(callbacks[0]).__name__ if callbacks else None, []).append(sum(spent))
            return module.head[0].weight

        data, inside = self.data(validation=0.1), {}
        contestants = {
            "no callback": fit,
            "SWAG, 20 snapshots": lambda: fit(SWAG(lr="keep", start=0.85)),
            "the monitor": lambda: fit(UncertaintyMonitor()),
        }
        self.run("overhead", "A fit with a callback, over one without", contestants, 0, torch.equal)
        # Whole fits differ by more from round to round than a callback costs.
        for name in ("SWAG", "UncertaintyMonitor"):
            added = statistics.median(inside[name]) - statistics.median(inside[None])
            share = added / self.measured["overhead"]["no callback"].seconds
            print(f"  the time inside {name}'s hooks adds {share:.1%}")

    def study(self):
        """Scaled from the jobs above: nine fits of 20 epochs, one attack, and each method on 18,000 images."""

        def seconds(job, contestant):
            return list(self.measured[job].values())[contestant].seconds

        epochs, images, attacked = 20 * 50_000 / TRAINING_ROWS, 18_000 / self.rows, 8000 / len(self.test[0][0])
        predictions = ("dropout", "variational", "ensemble", "swag")
        ours = epochs * (4 * seconds("epoch", 0) + seconds("members", 0)) + attacked * seconds("pgd", 0)
        ours += images * sum(seconds(job, 0) for job in predictions)
        loop = (
            epochs * 9 * seconds("epoch", 1)
            + attacked * seconds("pgd", 1)
            + images * (50 + 30 + 5 + 30) * seconds("dropout", 1)
        )
        print(
            f"\nThe published study, scaled: ours {ours / 60:.0f} min, a loop {loop / 60:.0f} min, {loop / ours:.2f}x"
        )


def within(tolerance):
    """On the mean absolute difference of probabilities. Where each side draws its own samples, it allows for those."""
    return lambda first, second: (first - second).abs().mean() < tolerance


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-10 as an .npz. Downloaded through torchvision by default.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", default=[*JOBS, "overhead", "study"])
    options = parser.parse_args()
    hush()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.data, options.rounds, folder)
        for job in options.jobs:
            getattr(bench, job)()
