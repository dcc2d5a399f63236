"""Results as DataFrames, and as Jupyter shows them."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar

from cryobench.core.errors import SettingsError, unknown

if TYPE_CHECKING:
    import pandas

MOST_ROWS_SHOWN = 10


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


class Tabular:
    """A result that has tables. `_TABLES` names them, each with the columns that a notebook shows.
    Each is an attribute that holds rows, unless `_rows` says otherwise."""

    _TABLES: ClassVar[Mapping[str, Sequence[str]]]

    def to_pandas(self, table: str | None = None) -> "pandas.DataFrame":
        """Get one of its tables, with the columns of the CSV file. What is not known is missing.

        Args:
            table: Its name, as a notebook shows it. By default, the first.

        Example:
            areas = model.write_map("scene.tif", "maps", zones=glaciers).to_pandas("zones")
        """
        import pandas

        table = table or next(iter(self._TABLES))
        if table not in self._TABLES:
            raise SettingsError(unknown("table", table, self._TABLES))
        rows = list(self._rows(table))
        frame = pandas.DataFrame(rows, columns=None if rows else self._TABLES[table])
        # As when the file is read, a column with nothing known is one of numbers.
        return frame.astype(dict.fromkeys(frame.columns[frame.isna().all()], float))

    def _rows(self, table: str) -> Iterable[Mapping[str, Any]]:
        return getattr(self, table)

    def _sentences(self) -> Iterable[str]:
        """What a reader of the tables must know."""
        return (f"Warning: {warning}." for warning in getattr(self, "warnings", ()))

    def _repr_html_(self) -> str:
        parts = [f"<p>{escape(sentence)}</p>" for sentence in self._sentences()]
        for name, columns in self._TABLES.items():
            frame = self.to_pandas(name).reindex(columns=columns)
            # A column that says nothing would only push the others off the page.
            frame = frame.mask(frame == "").dropna(axis="columns", how="all")
            if len(frame):
                parts += [
                    f'<p><code>.to_pandas("{name}")</code></p>',
                    frame.to_html(
                        index=False, na_rep="–", max_rows=MOST_ROWS_SHOWN, float_format=_short
                    ),
                ]
        # Or a notebook would take what lies between two dollars for a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
