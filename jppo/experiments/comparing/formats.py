"""A table of text and its notes, in Markdown and in LaTeX. No name is read as markup."""

import re
import unicodedata
from collections.abc import Sequence

Cells = Sequence[Sequence[str]]
_OF_LATEX = {
    **{x: f"\\{x}" for x in "&%$#_{}"},
    **{x: f"{{{x}}}" for x in "[]*`'"},  # which could go on from \\, or make a ligature
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", '"': r"\texttt{\symbol{34}}", "ß": r"\ss{}"},
    **{"±": r"$\pm$", "\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$"},
    **{"\N{EN DASH}": "--", "\N{EM DASH}": "---", "\N{RIGHTWARDS ARROW}": r"$\to$"},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK_CAPITALS = "ΓΔΘΛΞΠΣΦΨΩ"


def markdown(cells: Cells, left: int, notes: Sequence[str]) -> str:
    """The first `left` columns are aligned to the left."""
    header, *rows = ([_in_markdown(x) for x in row] for row in cells)
    rule = [":--"] * left + ["--:"] * (len(header) - left)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return "\n\n".join([table, *map(_in_markdown, notes)]) + "\n"


def latex(cells: Cells, left: int, notes: Sequence[str]) -> str:
    """It needs no package."""
    header, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in cells)
    width = len(cells[0])
    text = " ".join(map(_in_latex, notes))
    below = rf"\multicolumn{{{width}}}{{p{{0.95\linewidth}}}}{{\footnotesize {text}}} \\"
    start = rf"\begin{{tabular}}{{{'l' * left}{'r' * (width - left)}}}"
    lines = [start, r"\hline", header, r"\hline", *rows, r"\hline", *[below] * bool(notes)]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _in_markdown(text: str) -> str:
    """An underscore within a word, and brackets that make no link, are safe as they are."""
    marked = r"[\\`*<>|~$&]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])"
    return re.sub(marked, lambda match: f"\\{match[0]}", " ".join(text.split()))


def _in_latex(text: str) -> str:
    found = "".join(map(_symbol, unicodedata.normalize("NFKC", " ".join(text.split()))))
    return re.sub(r"(?<![^ {}])-(?=\d)", "$-$", found)


def _symbol(character: str) -> str:
    if character in _OF_LATEX:
        return _OF_LATEX[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    name = unicodedata.name(character, "").split(" ")[-1].lower().replace("lamda", "lambda")
    if "\u03b1" <= character <= "\u03c9" and name != "omicron":
        return f"$\\{name}$"
    if character in _GREEK_CAPITALS:
        return f"$\\{name.title()}$"
    return f"U+{ord(character):04X}"  # which pdfLaTeX has no font for
