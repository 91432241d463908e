"""Ranking a collection's texts by the words of a query, with FTS5's BM25."""

import re

from ._store import Database, count_records
from .errors import ArgumentError, wrong_type

MOST_WORDS = 4096
#: It holds no quote, nor any other of ASCII's signs. FTS5's own tokenizer does the rest.
_WORD = re.compile(r"[^\s\x00-/:-@\[-`{-\x7f\ud800-\udfff]+")
#: The most that FTS5 adds to a score for a common word: one that over half of the texts have.
_COMMON_SCORE = 2.2e-6


def quoted_words(text: str) -> list[str]:
    """Each is a string in FTS5's syntax."""
    if not isinstance(text, str):
        raise wrong_type("text", text, "a str")
    words = {word.lower(): f'"{word}"' for word in _WORD.findall(text)}
    if len(words) > MOST_WORDS:
        raise ArgumentError(f"text has {len(words)} different words; the most is {MOST_WORDS}")
    return list(words.values())


def _any_of(words: list[str]) -> str:
    return f"({' OR '.join(words)})"


def _common(db: Database, words: list[str]) -> list[str]:
    select = f"SELECT 1 FROM words(?) LIMIT 1 OFFSET {count_records(db) // 2}"
    return [word for word in words if db.execute(select, [word]).fetchall()]


def best_texts(
    db: Database, words: list[str], passing: list[int] | None, depth: int
) -> list[tuple[int, float]]:
    """The ids and the scores of the best texts, among those that pass."""
    select = "SELECT rowid, -bm25(words) FROM words(?)"
    if passing is not None:
        # SQLite then scores only the texts that pass.
        db.create_function("passes", 1, set(passing).__contains__)
        select += " WHERE passes(rowid)"

    def ranked(*queries: str) -> list[tuple[int, float]]:
        union = " UNION ALL ".join([select] * len(queries))
        return db.execute(f"{union} ORDER BY 2 DESC, 1 LIMIT {depth}", queries).fetchall()

    # Nearly every text has a word such as "the". Those with no better word are seldom needed.
    may_fill = len(words) > 1 and (passing is None or len(passing) > depth)
    common = _common(db, words) if may_fill else []
    if common and (rare := [word for word in words if word not in common]):
        best = ranked(*(f"{_any_of(rare)} {join} {_any_of(common)}" for join in ("AND", "NOT")))
        if len(best) == depth and best[-1][1] > _COMMON_SCORE * len(common):
            return best
    return ranked(_any_of(words))
