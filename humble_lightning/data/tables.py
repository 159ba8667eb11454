"""A CSV file with named target and feature columns."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from humble_lightning.data.csv_file import MISSING, Sheet
from humble_lightning.data.splits import Batches, Content, Splits
from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.files import existing

MOST_CATEGORIES = 1000


class CSV(Splits):
    """No row is dropped and no column retyped: a cell that does not fit is an error that names it.

    Args:
        path: The file.
        target: The column to predict, or several for regression.
        features: The columns of numbers. All other columns by default.
        categorical: Columns of text to use as features, one input for each distinct value.
        name: A column that names each row in predictions.
        classify: Whether the target holds classes.
        decimal: The decimal mark, for a file whose numbers leave it open.
        encoding: Of the file.
        test_rows: A JSON file that lists the test rows, counted from 0, of each of several standard splits.
        fold: Which of those splits to use.
    """

    def __init__(
        self,
        path: str | Path,
        target: str | list[str],
        features: list[str] | None = None,
        categorical: list[str] | None = None,
        name: str | None = None,
        classify: bool = False,
        decimal: Literal[".", ","] | None = None,
        encoding: str = "utf-8",
        test_rows: str | Path | None = None,
        fold: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.targets = existing(path, "table"), [target] if isinstance(target, str) else list(target)
        self.features, self.categorical, self.row_name, self.classify = features, categorical or [], name, classify
        self.decimal, self.encoding = check_choice("decimal", decimal, (None, ".", ",")), encoding
        self.test_rows, self.fold = test_rows and existing(test_rows, "file of test rows"), check_count("fold", fold, 0)
        if not self.targets or (classify and len(self.targets) > 1):
            raise HumbleError("Name one target column, or several for regression.")

    def read(self) -> Content:
        named = [*self.targets, *self.categorical, *([self.row_name] if self.row_name else [])]
        sheet = Sheet(self.path, [*named, *(self.features or ())], self.encoding)
        features = sheet.others(named) if self.features is None else self.features
        if not features + self.categorical:
            raise HumbleError(f"{self.path} has no feature column.")
        if twice := [name for name in self.targets if any(sheet.same(name, f) for f in features + self.categorical)]:
            raise HumbleError(f"The target {twice[0]!r} cannot be a feature too.")
        input_format = {
            "kind": "table",
            "features": features,
            "categories": {name: _categories(sheet, name) for name in self.categorical},
            "name": self.row_name,
        }
        numeric = [] if self.classify else self.targets
        values, problems = read_rows(sheet, input_format, self.decimal, numeric)
        if problems:
            raise HumbleError(
                f"In {self.path}, {problems[min(problems)]} ({len(problems)} rows have such a cell). Mend the cells, "
                "or leave the column out of features. A column of text can be categorical, or the rows' name."
            )
        if len(values) > 2 and values[-1].any() and torch.allclose(values[:-1].sum(0), values[-1], rtol=1e-4):
            raise HumbleError(f"The last row of {self.path} is the sum of the others. Remove the row of totals.")
        names, targets = self.targets, values[:, : len(numeric)]
        if self.classify:
            names = _categories(sheet, self.targets[0])
            labels = {name: label for label, name in enumerate(names)}
            targets = torch.tensor([labels[text] for text in sheet.texts(self.targets[0])])
        inputs = values[:, len(numeric) :]
        return Content(targets, self._parts(sheet.rows), names, input_format, str(self.path.resolve()), inputs)

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        return _TableBatches(rows, self.content)

    def model_arguments(self) -> dict[str, Any]:
        outputs = "num_classes" if self.classify else "num_targets"
        return {"num_features": self.content.inputs.shape[1], outputs: len(self.target_names)}

    def _parts(self, rows: int) -> dict[str, Tensor]:
        every = torch.arange(rows)
        if not self.test_rows:
            return {"train": every}
        try:
            test = every[json.loads(Path(self.test_rows).read_bytes())[self.fold]]
        except (ValueError, LookupError, TypeError) as error:
            raise HumbleError(f"{self.test_rows} does not list rows below {rows} for fold {self.fold}.") from error
        return {"train": every[~torch.isin(every, test)], "test": test}


class _TableBatches(Batches):
    def __init__(self, rows: Tensor, content: Content) -> None:
        super().__init__(rows)
        self.content = content

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.content.inputs[rows], self.content.targets[rows]


def read_rows(
    sheet: Sheet, input_format: dict[str, Any], decimal: str | None = None, first: list[str] | None = None
) -> tuple[Tensor, dict[int, str]]:
    """The columns ``first`` and then the inputs, with the reason for each row that has an unusable cell."""
    names = [*(first or ()), *input_format["features"]]
    columns = [sheet.numbers(names, decimal)]
    problems: dict[int, str] = {}
    for name, values in reversed(list(zip(names, columns[0].T, strict=True))):
        if len(rows := np.isnan(values).nonzero()[0].tolist()):
            texts = sheet.texts(name)
            problems |= {row: sheet.fault(row, name, texts[row]) for row in rows}
    for name, categories in input_format["categories"].items():
        texts, codes = sheet.texts(name), {category: code for code, category in enumerate(categories)}
        columns.append(np.array([codes.get(text, -1) for text in texts])[:, None] == np.arange(len(codes)))
        for row in np.flatnonzero(~columns[-1].any(1)).tolist():
            problems.setdefault(row, sheet.fault(row, name, texts[row], "a known category"))
    return torch.from_numpy(np.concatenate(columns, axis=1)).to(torch.get_default_dtype()), problems


def _categories(sheet: Sheet, name: str) -> list[str]:
    texts = sheet.texts(name)
    spellings: dict[str, str] = {}
    for text in (categories := sorted(set(texts))):
        # "None" and "-" are common names of real categories.
        if text.lower() in MISSING and text.lower() not in ("none", "-"):
            raise HumbleError(f"In {sheet.path}, {sheet.fault(texts.index(text), name, text)}.")
        if (other := spellings.setdefault(text.casefold(), text)) != text:
            raise HumbleError(
                f"In {sheet.path}, column {name!r} has both {other!r} and {text!r} (data row {texts.index(text) + 1}). "
                "Spell each category one way."
            )
    if len(categories) > MOST_CATEGORIES:
        raise HumbleError(f"Column {name!r} has {len(categories)} distinct values, and the limit is {MOST_CATEGORIES}.")
    return categories
