"""Numbers in a table's cells, as spreadsheets rewrite them."""

import re

from vpo_jax.errors import UserError

_UNIT = r"[-−+%$€£\s]*"
# Spreadsheets separate cells with semicolons where the comma is the decimal mark, and the point marks thousands.
_THOUSANDS_OR_DECIMALS = re.compile(rf"{_UNIT}[1-9]\d{{0,2}}([.,])\d{{3}}{_UNIT}")
_DECIMAL_POINT = re.compile(rf"{_UNIT}\d[\d,]*\.\d+{_UNIT}")
_DECIMAL_COMMA = re.compile(rf"({_UNIT})(\d+|\d{{1,3}}(?:[.\s]\d{{3}})+),(\d+(?:E[-+]\d+)?{_UNIT})")
_MONTH = r"(?:jan|feb|f[eé]v|m[aä]r|mrz|a[pbv]r|ma[yi]|ju[nl]|jui|aug|ago|sep|o[ck]t|nov|d[eéi][cz])[^\W\d]*\.?"
_DATE = rf"\d+([-/.])\d+\1\d+|\d\d\.\d\d\.|\d+(?:-|\. ?| ){_MONTH}(?:[- ]\d+)?|{_MONTH}[- ]\d+(?:, \d+)?"
_LOSSES = {
    rf"(?:{_DATE})(?:[ T]\d+:[\d:]+(?: [ap]m)?)?|\d+:\d\d:\d\d(?: [ap]m)?": (
        "a date or a time, which a spreadsheet makes of 1/2 or 3:4. Write a fraction as \\frac{1}{2}, and a date in "
        "\\text{}"
    ),
    rf"{_UNIT}\({_UNIT}\d+(?:,\d{{3}})*(?:\.\d+)?{_UNIT}\){_UNIT}|[$€£]\s*-|-\s*[$€£]": (
        "how accountants write a negative number or zero. Write it as in -7"
    ),
    r"-?\d[.,]\d+(?-i:E)\+(?!0)\d\d+": "a long number that a spreadsheet rounded. Write it in full, or as 6.02e23",
    r"-?\d{1,2}(?:,\d\d)+,\d{3}(?:\.\d+)?": "one number or a list. Write it as in 1234567, or as in 12, 34, 567",
}


class Numbers:
    """Reads the rows of one file. Each number that can be read in two ways is refused."""

    def __init__(self, delimiter: str, columns: tuple[str, ...]) -> None:
        """`columns`, in lower case, hold maths. Their decimal commas become points, and other cells stay as written."""
        self._semicolons, self._columns = delimiter == ";", columns
        self._has_points = False
        self._needs_points = self._needs_commas = ""  # the error, if the file has the other decimal mark

    def read(self, location: str, row: dict[str, str]) -> dict[str, str]:
        return {column: self._cell(location, column, cell) for column, cell in row.items()}

    def finish(self) -> None:
        if error := self._needs_commas if self._has_points else self._needs_points:
            raise UserError(error)

    def _cell(self, location: str, column: str, cell: str) -> str:
        def fault(text: str) -> str:
            return f"{location}: the cell {cell!r} of column {column!r} {text}."

        if mark := _THOUSANDS_OR_DECIMALS.fullmatch(cell):
            if self._semicolons and not self._needs_points:
                self._needs_points = fault(
                    f"is ambiguous. In a file with semicolons, {mark[1]!r} can mark thousands or decimals. Write "
                    "numbers as in 70000 and 70.5, or use commas between the cells"
                )
            return cell
        self._has_points |= self._semicolons and bool(_DECIMAL_POINT.fullmatch(cell))
        if column.lower() not in self._columns:
            return cell
        for pattern, loss in _LOSSES.items():
            if re.fullmatch(pattern, cell.strip(), re.IGNORECASE):
                raise UserError(fault(f"may be {loss}"))
        if not (number := _DECIMAL_COMMA.fullmatch(cell)):
            return cell
        error = fault("may be a decimal or a list. Write a decimal as in 3.5, and a list as in 3, 5")
        if not self._semicolons:
            raise UserError(error)
        self._needs_commas = self._needs_commas or error
        return f"{number[1]}{''.join(filter(str.isdigit, number[2]))}.{number[3]}"
