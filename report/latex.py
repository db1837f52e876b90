"""Tables for LaTeX. All text is escaped."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from gazeops.report.page import Table

SPECIAL = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    # After a row's end these two would be read as its options.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "°": r"$^\circ$",
    "×": r"$\times$",
    "−": "$-$",
    "–": r"\textendash{}",
}
# pdfLaTeX has no Greek in text. It has no command either for the letters that look like Latin ones.
GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


def escape(text: str) -> str:
    escaped = "".join(map(_escaped, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _escaped(character: str) -> str:
    if character in GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.capitalize() if character.isupper() else name.lower()}$"
    return SPECIAL.get(character, character if character.isprintable() else " ")


def _stacked(header: str) -> str:
    """Short lines, so that a column is no wider than its numbers."""
    lines = [
        escape(line) for line in textwrap.wrap(header, 10, break_long_words=False, break_on_hyphens=False)
    ]
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else escape(header)


def tabular(table: Table, comments: Sequence[str] = ()) -> str:
    """For `\\input` inside a table environment. It needs the booktabs package."""
    lines = [
        *("% " + "".join(c if c.isprintable() else " " for c in comment) for comment in comments),
        r"\begin{tabular}{l" + "r" * (len(table.header) - 1) + "}",
        r"\toprule",
        " & ".join(map(_stacked, table.header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(escape, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
