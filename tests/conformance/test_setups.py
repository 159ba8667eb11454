"""Every method under each of Lightning's ways of training: it works, or is refused at once with the way out."""

import functools
import itertools

import pytest

from humble_lightning import HMC, SGMCMC, SWAG, Variational
from humble_lightning.conformance import SETUPS, check_setup
from tests.conformance.test_methods import METHODS

DEFAULTS = METHODS | {"swag": functools.partial(SWAG, 8), "variational": functools.partial(Variational, kl_weight=0.1)}
DEFAULTS |= {"sgmcmc": functools.partial(SGMCMC, 4), "hmc": functools.partial(HMC, 8, chains=1, warmup=12, steps=4)}
#: The way out that each refusal names, and the method that takes it. All other pairs work as they are.
REFUSED = {
    ("swag", "early_stopping"): (r"SWAG\(start=epoch\)", functools.partial(SWAG, 8, start=1)),
    ("swag", "timer"): (r"SWAG\(start=epoch\)", functools.partial(SWAG, 8, start=5)),
    ("variational", "two_optimisers"): ("add_kl=False", functools.partial(Variational, add_kl=False)),
    **{
        ("variational", setup): ("Set rows=", functools.partial(Variational, rows=256, kl_weight=0.1))
        for setup in ("stream", "two_loaders", "combined_loader", "ready_batches")
    },
    **{
        ("sgmcmc", setup): ("Set rows=", functools.partial(SGMCMC, 4, rows=256))
        for setup in ("two_loaders", "combined_loader", "ready_batches")
    },
    # These need another Trainer, or another method.
    ("sgmcmc", "early_stopping"): ("no other stop", None),
    ("sgmcmc", "timer"): ("no other stop", None),
    ("sgmcmc", "stream"): ("max_steps", None),
    ("sngp", "lazy_layers"): ("Give it its size", None),
    **{("hmc", setup): ("Use SGMCMC", None) for setup in ("two_optimisers", "two_loaders", "combined_loader")},
}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "setup"), list(itertools.product(DEFAULTS, SETUPS)))
def test_it_works_or_is_refused_with_a_way_out_that_does(method, setup):
    refusal = check_setup(DEFAULTS[method], setup)
    if (method, setup) in REFUSED:
        way_out, mended = REFUSED[method, setup]
        with pytest.raises(type(refusal), match=way_out):
            raise refusal
        refusal = mended and check_setup(mended, setup)
    assert refusal is None
