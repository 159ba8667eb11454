"""A CSV file with named target and feature columns."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from humble_lightning.data.csv_file import MISSING, CSVFile, describe_bad_cell
from humble_lightning.data.splits import Batches, Content, Splits
from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.files import existing

MOST_CATEGORIES = 1000
# These often mean no value, but are also common names of real categories.
CATEGORY_NAMES = ("none", "-")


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
        self.path = existing(path, "table")
        self.targets = [target] if isinstance(target, str) else list(target)
        self.features = features
        self.categorical = categorical or []
        self.row_name = name
        self.classify = classify
        self.decimal = check_choice("decimal", decimal, (None, ".", ","))
        self.encoding = encoding
        self.test_rows = test_rows and existing(test_rows, "file of test rows")
        self.fold = check_count("fold", fold, 0)
        if not self.targets or (classify and len(self.targets) > 1):
            raise HumbleError("Name one target column, or several for regression.")

    def read(self) -> Content:
        """Returns inputs of shape ``(rows, inputs)``: the features, and then each categorical column one-hot."""
        named = [*self.targets, *self.categorical]
        if self.row_name:
            named.append(self.row_name)
        file = CSVFile(self.path, named + list(self.features or ()), self.encoding)
        input_format = {
            "kind": "table",
            "features": self._feature_names(file, named),
            "categories": {name: _categories(file, name) for name in self.categorical},
            "name": self.row_name,
        }
        if self.classify:
            inputs = self._read_checked(file, input_format)
            names = _categories(file, self.targets[0])
            label_of = {name: label for label, name in enumerate(names)}
            targets = torch.tensor([label_of[text] for text in file.texts(self.targets[0])])
        else:
            # Read together, so that the targets' cells help to tell the decimal mark.
            values = self._read_checked(file, input_format, self.targets)
            names = self.targets
            targets = values[:, : len(names)]
            inputs = values[:, len(names) :]
        return Content(
            targets=targets,
            parts=self._parts(file.row_count),
            names=names,
            input_format=input_format,
            source=str(self.path.resolve()),
            inputs=inputs,
        )

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        """Returns batches of unscaled inputs, of shape ``(rows, inputs)``, and their targets."""
        return _TableBatches(rows, self.content)

    def model_arguments(self) -> dict[str, Any]:
        """Returns ``num_features``, and ``num_classes`` or ``num_targets``."""
        outputs = "num_classes" if self.classify else "num_targets"
        return {"num_features": self.content.inputs.shape[1], outputs: len(self.target_names)}

    def _feature_names(self, file: CSVFile, named: Sequence[str]) -> list[str]:
        features = self.features
        if features is None:
            features = file.other_columns(named)
        input_columns = [*features, *self.categorical]
        if not input_columns:
            raise HumbleError(f"{self.path} has no feature column.")
        for target in self.targets:
            if any(file.is_same_column(target, column) for column in input_columns):
                raise HumbleError(f"The target {target!r} cannot be a feature too.")
        return features

    def _read_checked(self, file: CSVFile, input_format: dict[str, Any], targets: Sequence[str] = ()) -> Tensor:
        values, problems = read_rows(file, input_format, self.decimal, targets)
        if problems:
            raise HumbleError(
                f"In {self.path}, {problems[min(problems)]} ({len(problems)} rows have such a cell). Mend the cells, "
                "or leave the column out of features. A column of text can be categorical, or the rows' name."
            )
        if _ends_in_totals(values):
            raise HumbleError(f"The last row of {self.path} is the sum of the others. Remove the row of totals.")
        return values

    def _parts(self, row_count: int) -> dict[str, Tensor]:
        rows = torch.arange(row_count)
        if not self.test_rows:
            return {"train": rows}
        try:
            folds = json.loads(Path(self.test_rows).read_bytes())
            test = rows[folds[self.fold]]
        except (ValueError, LookupError, TypeError) as error:
            raise HumbleError(f"{self.test_rows} does not list rows below {row_count} for fold {self.fold}.") from error
        return {"train": rows[~torch.isin(rows, test)], "test": test}


class _TableBatches(Batches):
    def __init__(self, rows: Tensor, content: Content) -> None:
        super().__init__(rows)
        self.content = content

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.content.inputs[rows], self.content.targets[rows]


def read_rows(
    file: CSVFile, input_format: dict[str, Any], decimal: str | None = None, targets: Sequence[str] = ()
) -> tuple[Tensor, dict[int, str]]:
    """Reads every row of a table as a network's input.

    Args:
        file: The table.
        input_format: Names its ``features`` and its columns' ``categories``.
        decimal: The decimal mark, if the file's numbers leave it open.
        targets: Further columns of numbers, which come first.

    Returns:
        Floats of shape ``(rows, targets + features + categories)``, and for each row that has an unusable cell, by its
        index, what is wrong with the first such cell.
    """
    names = [*targets, *input_format["features"]]
    numbers = file.numbers(names, decimal)
    problems: dict[int, str] = {}
    for name, values in zip(names, numbers.T, strict=True):
        bad_rows = np.flatnonzero(np.isnan(values)).tolist()
        if not bad_rows:
            continue
        texts = file.texts(name)
        for row in bad_rows:
            problems.setdefault(row, describe_bad_cell(row, name, texts[row]))

    blocks = [numbers]
    for name, categories in input_format["categories"].items():
        texts = file.texts(name)
        code_of = {category: code for code, category in enumerate(categories)}
        codes = np.array([code_of.get(text, -1) for text in texts])
        one_hot = codes[:, None] == np.arange(len(categories))
        blocks.append(one_hot)
        for row in np.flatnonzero(codes < 0).tolist():
            problems.setdefault(row, describe_bad_cell(row, name, texts[row], "a known category"))

    table = torch.from_numpy(np.concatenate(blocks, axis=1))
    return table.to(torch.get_default_dtype()), problems


def _ends_in_totals(values: Tensor) -> bool:
    last = values[-1]
    if len(values) <= 2 or not last.any():
        return False
    return torch.allclose(values[:-1].sum(0), last, rtol=1e-4)


def _categories(file: CSVFile, name: str) -> list[str]:
    texts = file.texts(name)
    categories = sorted(set(texts))
    spellings: dict[str, str] = {}
    for text in categories:
        if text.lower() in MISSING and text.lower() not in CATEGORY_NAMES:
            raise HumbleError(f"In {file.path}, {describe_bad_cell(texts.index(text), name, text)}.")
        other = spellings.setdefault(text.casefold(), text)
        if other != text:
            raise HumbleError(
                f"In {file.path}, column {name!r} has both {other!r} and {text!r} (data row {texts.index(text) + 1}). "
                "Spell each category one way."
            )
    if len(categories) > MOST_CATEGORIES:
        raise HumbleError(f"Column {name!r} has {len(categories)} distinct values, and the limit is {MOST_CATEGORIES}.")
    return categories
