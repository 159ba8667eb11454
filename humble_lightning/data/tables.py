"""A CSV file with named target and feature columns."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from humble_lightning.core.tags import hashes, mixed
from humble_lightning.data.assignment import numbered
from humble_lightning.data.batches import Batches
from humble_lightning.data.csv_file import MISSING, CSVFile, describe_bad_cell
from humble_lightning.data.csv_lines import column_key
from humble_lightning.data.limits import UNLIMITED, column_limits
from humble_lightning.data.splits import Content, Splits
from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.files import existing

MOST_CATEGORIES = 1000
# These often mean no value, but are also common names of real categories.
CATEGORY_NAMES = ("none", "-")

_WHOLE_NUMBER = re.compile(r"(?P<digits>-?\d+)[.,]0{1,2}")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_CELLS_HASHED_AT_ONCE = 2**17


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
        groups: A column whose equal cells mark the rows of one sample, such as a patient. They share a split.
        slices: A column whose values each get figures of their own, such as a site.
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
        groups: str | None = None,
        slices: str | None = None,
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
        self.tag_columns = {tag: name for tag, name in (("groups", groups), ("slices", slices)) if name}
        if not self.targets or (classify and len(self.targets) > 1):
            raise HumbleError("Name one target column, or several for regression.")

    def read(self) -> Content:
        """Returns inputs of shape ``(rows, inputs)``: the features, and then each categorical column one-hot."""
        named = [*self.targets, *self.categorical, *self.tag_columns.values()]
        if self.row_name:
            named.append(self.row_name)
        file = CSVFile(self.path, named + list(self.features or ()), self.encoding)
        text_columns = list(named)
        if not self.classify:
            text_columns = text_columns[len(self.targets) :]
        texts = file.texts(text_columns)
        input_format: dict[str, Any] = {
            "kind": "table",
            "features": self._feature_names(file, named),
            "categories": {name: _categories(file, name, texts[name]) for name in self.categorical},
            "name": self.row_name,
        }
        if self.classify:
            inputs = self._read_checked(file, input_format)
            (target,) = self.targets
            names = _categories(file, target, texts[target])
            _check_numeric_classes(file, target, names)
            targets = torch.from_numpy(_codes(texts[target], names))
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
            keys=self._row_keys(inputs, targets, input_format["features"], texts),
            is_fixed=bool(self.test_rows),
            tags={tag: _tags(file, name, texts[name]) for tag, name in self.tag_columns.items()},
        )

    @property
    def input_format(self) -> dict[str, Any]:
        """How a file becomes an input. ``limits`` holds the lowest and the highest plausible value of each input."""
        content = self.content
        rows = self.rows["train"]
        width = content.inputs.shape[1]
        lows = [-UNLIMITED] * width
        highs = [UNLIMITED] * width
        for column in range(len(content.input_format["features"])):
            lows[column], highs[column] = column_limits(content.inputs[rows, column].double().numpy())
        return content.input_format | {"limits": [lows, highs]}

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        """Returns batches of unscaled inputs, of shape ``(rows, inputs)``, and their targets."""
        return _TableBatches(rows, self.content)

    def model_arguments(self) -> dict[str, Any]:
        """Returns ``num_features``, and ``num_classes`` or ``num_targets``."""
        outputs = "num_classes" if self.classify else "num_targets"
        return {"num_features": self.content.inputs.shape[1], outputs: len(self.target_names)}

    def _row_keys(self, inputs: Tensor, targets: Tensor, features: list[str], texts: dict[str, list[str]]) -> Tensor:
        """A row is its inputs and its target. Once edited, it is still known by its inputs or by its name."""
        by_inputs = _hash_numbers(inputs[:, : len(features)], features)
        for name in self.categorical:
            by_inputs += _hash_texts(texts[name], name)
        if self.classify:
            by_target = _hash_texts(texts[self.targets[0]], self.targets[0])
        else:
            by_target = _hash_numbers(targets, self.targets)
        # Equal rows are common where columns take few values, and must not all land in one split.
        identities = numbered(by_inputs + by_target)
        by_name = identities
        if self.row_name:
            by_name = hashes(texts[self.row_name])
        return torch.stack([identities, by_inputs, by_name], 1)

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
        except (ValueError, LookupError, TypeError, OSError) as error:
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
    is_bad = np.isnan(numbers)
    for row in np.flatnonzero(is_bad.any(1)).tolist():
        name = names[is_bad[row].argmax()]
        problems[row] = describe_bad_cell(row, name, file.cell(row, name))

    blocks = [numbers]
    for name, texts in file.texts(list(input_format["categories"])).items():
        categories = input_format["categories"][name]
        codes = _codes(texts, categories)
        one_hot = codes[:, None] == np.arange(len(categories))
        blocks.append(one_hot)
        for row in np.flatnonzero(codes < 0).tolist():
            problems.setdefault(row, describe_bad_cell(row, name, texts[row], "a known category"))

    table = torch.from_numpy(np.concatenate(blocks, axis=1))
    return table.to(torch.get_default_dtype()), problems


def far_cells(file: CSVFile, inputs: Tensor, input_format: dict[str, Any]) -> dict[int, str]:
    """For each row that has a cell outside the format's ``limits``, by its index, what is wrong with the first."""
    if "limits" not in input_format:
        return {}
    names = input_format["features"]
    features = inputs[:, : len(names)].numpy()
    lows, highs = np.array(input_format["limits"], features.dtype)[:, : len(names)]
    is_far = (features < lows) | (features > highs)
    problems = {}
    for row in np.flatnonzero(is_far.any(1)).tolist():
        column = is_far[row].argmax()
        side = "below" if features[row, column] < lows[column] else "above"
        problems[row] = (
            f"data row {row + 1}, column {names[column]!r} holds {file.cell(row, names[column])!r}, "
            f"which is far {side} the range of the training rows"
        )
    return problems


def _tags(file: CSVFile, name: str, texts: list[str]) -> np.ndarray:
    """Spellings that differ in letter case or width alone are one."""
    spellings: dict[str, str] = {}
    tags = []
    for row, text in enumerate(texts):
        if _is_missing(text):
            raise HumbleError(f"In {file.path}, {describe_bad_cell(row, name, text)}.")
        key = unicodedata.normalize("NFKC", _spelling(text)).casefold()
        tags.append(spellings.setdefault(key, _spelling(text)))
    return np.array(tags, dtype=object)


def _hash_numbers(values: Tensor, names: Sequence[str]) -> Tensor:
    """Neither the columns' order nor digits beyond float32 count. Adding zero turns -0 into 0."""
    salts = hashes(map(column_key, names))
    chunks = values.split(max(1, _CELLS_HASHED_AT_ONCE // max(1, len(names))))
    words = ((chunk.float() + 0).view(torch.int32).long() for chunk in chunks)
    return torch.cat([mixed(chunk, salts).sum(1) for chunk in words])


def _hash_texts(texts: list[str], name: str) -> Tensor:
    distinct = list(set(texts))
    codes = torch.from_numpy(_codes(texts, distinct))
    return mixed(hashes(map(_spelling, distinct)), hashes([column_key(name)]))[codes]


def _ends_in_totals(values: Tensor) -> bool:
    last = values[-1]
    if len(values) <= 2 or not last.any():
        return False
    return torch.allclose(values[:-1].sum(0), last, rtol=1e-4)


def _is_missing(text: str) -> bool:
    return text.lower() in MISSING and text.lower() not in CATEGORY_NAMES


def _spelling(text: str) -> str:
    """Exports write a whole number as 1 or 1.0, and an accent as one character or two."""
    if match := _WHOLE_NUMBER.fullmatch(text):
        return match["digits"]
    return unicodedata.normalize("NFC", text)


def _codes(texts: list[str], categories: Sequence[str]) -> np.ndarray:
    """The index of each text's category, or -1."""
    code_of = {_spelling(category): code for code, category in enumerate(categories)}
    known = {text: code_of.get(_spelling(text), -1) for text in set(texts)}
    known |= {category: code for code, category in enumerate(categories)}
    return np.array([known[text] for text in texts])


def _check_numeric_classes(file: CSVFile, name: str, classes: list[str]) -> None:
    spellings: dict[float, str] = {}
    for text in filter(_PLAIN_NUMBER.fullmatch, classes):
        other = spellings.setdefault(float(text), text)
        if other != text:
            raise HumbleError(
                f"In {file.path}, column {name!r} has both {other!r} and {text!r}. Spell each class one way, or put "
                "a letter before the codes if they are different classes."
            )


def _categories(file: CSVFile, name: str, texts: list[str]) -> list[str]:
    longest_first = sorted(set(texts), key=lambda text: (len(text), text), reverse=True)
    categories = sorted({_spelling(text): text for text in longest_first}.values())
    spellings: dict[str, str] = {}
    for text in categories:
        if _is_missing(text):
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
