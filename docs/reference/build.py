"""Builds the API reference from the docstrings, into docs/api."""

from pathlib import Path

import pdoc

import humble_lightning
from humble_lightning import conformance, metrics
from humble_lightning.data.arrays import Downloaded
from humble_lightning.data.images import Images
from humble_lightning.data.splits import Splits
from humble_lightning.models.learner import Learner

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "api"
PACKAGES = (humble_lightning, metrics, conformance)

# The package imports its names on first use, and pdoc finds only those that it holds already.
vars(humble_lightning).update({name: getattr(humble_lightning, name) for name in humble_lightning.__all__})
# The shipped modules and datamodules pass further arguments on to these, so readers need them too.
for base in (Learner, Splits, Images, Downloaded):
    setattr(humble_lightning, base.__name__, base)
    humble_lightning.__all__.append(base.__name__)
pdoc.render.configure(docformat="google", template_directory=HERE, show_source=False)
pdoc.pdoc(*(package.__name__ for package in PACKAGES), output_directory=OUTPUT)

for package in PACKAGES:
    page = (OUTPUT / f"{package.__name__.replace('.', '/')}.html").read_text(encoding="utf-8")
    wanted = [name for name in package.__all__ if callable(getattr(package, name))]
    if missing := [name for name in wanted if f'<section id="{name}"' not in page]:
        raise SystemExit(f"The reference of {package.__name__} lacks {missing}.")
print(f"The reference: {OUTPUT / 'index.html'}")
