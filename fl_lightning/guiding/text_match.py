"""Matching class names to public classes by their words alone."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fl_lightning.guiding.selection import MATCHES_PER_CLASS, Match, Selection


def words(text: str) -> str:
    """Lower case, without punctuation or a plural s."""
    return " ".join(re.sub(r"(?<=\w{2}[^s])s$", "", word) for word in re.findall(r"[^\W_]+", text.lower()))


def match_by_text(classes: Sequence[str], descriptions: Mapping[str, str]) -> Selection:
    """`descriptions` maps each public id to "name, other name: definition"."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    ids, queries = list(descriptions), [words(name) for name in classes]
    names = [[words(name) for name in text.partition(":")[0].split(",")] for text in descriptions.values()]

    def cosines(documents: list[str], **options: object) -> np.ndarray:
        vectoriser = TfidfVectorizer(**options).fit([*documents, *queries, "padding"])
        return np.asarray((vectoriser.transform(queries) @ vectoriser.transform(documents).T).toarray())

    # A "tree frog" is a frog and no tree, so only a name's last words count as a hit.
    hits = np.array(
        [[max(1.0 if n == q else 0.6 * n.endswith(f" {q}") for n in own) for own in names] for q in queries]
    )
    by_word = cosines([words(text) for text in descriptions.values()], stop_words="english")
    by_letter = cosines([" ".join(own) for own in names], analyzer="char_wb", ngram_range=(3, 5))
    matches = {
        name: [
            Match(
                id=ids[index],
                name=re.split("[,:]", descriptions[ids[index]])[0],
                similarity=round(float(scores[index]), 3),
            )
            for index in np.argsort(-scores, kind="stable")[:MATCHES_PER_CLASS]
        ]
        for name, scores in zip(classes, 0.5 * hits + 0.4 * by_word + 0.1 * by_letter, strict=True)
    }
    return Selection("a text match on ImageNet's names and definitions", matches)
