"""Formats the summary as LaTeX that compiles on its own, and that a paper can \\input."""

import re
import unicodedata

from dbdn_cli.benchmark.summary import Summary, Value
from dbdn_cli.utils.formatting import escape_unprintable

# Every replacement works in LaTeX's default font encoding, without a package.
_REPLACEMENTS = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    # After the end of a row, these would be arguments of \\.
    "[": "{[}",
    "*": "{*}",
    # These would form ligatures.
    "`": r"\`{}",
    "'": "'{}",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "–": r"\textendash{}",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_CHARACTER_MACRO = r"\dbdnchar"
_CHARACTER_DEFINITION = r"""% The character if the font has it, and else its code point.
\providecommand{\dbdnchar}[1]{\ifdefined\Umathcode\iffontchar\font"#1 \char"#1\relax
  \else[U+#1]\fi\else[U+#1]\fi}"""
# After the first \documentclass, LaTeX redefines that command as an error.
_PREAMBLE = r"""% Compiles on its own. In a paper, \input it inside a table environment.
\expandafter\ifx\csname @twoclasseserror\endcsname\documentclass
  \def\dbdnend{}
\else
  \documentclass{article}
  \usepackage[paperwidth=WIDTHpt, paperheight=HEIGHTpt, margin=20pt]{geometry}
  \pagestyle{empty}
  \def\dbdnend{\end{document}}
  \begin{document}\centering
\fi"""
_RANK_COMMANDS = {1: r"\textbf", 2: r"\underline"}
_CHARACTER_WIDTH, _COLUMN_GAP, _ROW_HEIGHT, _MARGINS = 6.5, 12, 13, 60  # points
_MAX_PAGE_SIZE = 16_000  # TeX's limit is 16,383 points


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS or character.isascii():
        return _REPLACEMENTS.get(character, character)
    decomposed = unicodedata.normalize("NFD", character)
    base, accent = decomposed[0], decomposed[1:]
    if base.isascii() and base.isalpha() and accent in _ACCENTS:
        return rf"\{_ACCENTS[accent]}{{{r'\i' if base == 'i' else base}}}"
    return f"{_CHARACTER_MACRO}{{{ord(character):04X}}}"


def escape_latex(text: str) -> str:
    text = unicodedata.normalize("NFC", escape_unprintable(text))
    # Repeated hyphens would become a dash.
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_character, text)))


def _format_value(value: Value) -> str:
    text = escape_latex(value.text)
    return f"{_RANK_COMMANDS[value.rank]}{{{text}}}" if value.rank else text


def _estimate_width(cell: list[Value]) -> float:
    text = "/".join(value.text for value in cell)
    code_point_count = escape_latex(text).count(_CHARACTER_MACRO)
    return _CHARACTER_WIDTH * (len(text) + 7 * code_point_count) + _COLUMN_GAP


def has_unsupported_characters(latex: str) -> bool:
    return _CHARACTER_MACRO in latex


def format_latex(summary: Summary) -> str:
    header = [[Value(text)] for text in summary.headers]
    sections = [[header], *(list(map(summary.list_cells, rows)) for rows in summary.sections)]
    lines = [rf"\begin{{tabular}}{{llcrr{'c' * len(summary.datasets)}}}", r"\hline"]
    for section in sections:
        for row in section:
            lines.append(" & ".join("/".join(map(_format_value, cell)) for cell in row) + r" \\")
        lines.append(r"\hline")
    legend = r"The \textbf{best} and the \underline{second best} of each scale are marked."
    for note in (legend, *map(escape_latex, summary.notes)):
        lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {note}}} \\")
    lines.append(r"\end{tabular}")
    table = "\n".join(lines)

    columns = zip(*(row for section in sections for row in section), strict=True)
    width = sum(max(map(_estimate_width, column)) for column in columns)
    width = max(width, *(_estimate_width([Value(note)]) for note in summary.notes))
    preamble = _PREAMBLE
    for name, size in (("WIDTH", width), ("HEIGHT", _ROW_HEIGHT * len(lines))):
        preamble = preamble.replace(name, f"{min(size + _MARGINS, _MAX_PAGE_SIZE):.0f}")
    definitions = [_CHARACTER_DEFINITION] if has_unsupported_characters(table) else []
    return "\n".join([*definitions, preamble, table, r"\dbdnend", ""])
