"""The published metrics of ChartQA, DocVQA and VQA.

Each scores one reply against a row's gold answers, from 0 to 1.
"""

import re
from collections.abc import Sequence

_CHART_TOLERANCE = 0.05
_MIN_SIMILARITY = 0.5
_VOTES_FOR_FULL_SCORE = 3

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't couldn't've hadn't've mightn't've shouldn't've wouldn't've
    could've might've must've not've should've they've we've what've where've who've would've you've
    he'd how'd it'd somebody'd someone'd something'd there'd they'd where'd who'd you'd
    he'd've it'd've she'd've somebody'd've someone'd've something'd've there'd've they'd've we'd've who'd've you'd've
    how'll it'll somebody'll someone'll something'll they'll what'll who'll why'll you'll
    he's how's somebody's someone's that's there's what's when's where's who's why's
    there're they're what're why're you're ma'am o'clock 'ow's'at 'twas y'all y'all'll y'all'd've
"""


def _vqa_replacements() -> dict[str, str]:
    """Map each word that VQA's script normalises to its standard form, such as `dont` to `don't` and `two` to `2`."""
    replacements = {}
    for contraction in _CONTRACTIONS.split():
        for index, character in enumerate(contraction):
            if character == "'":
                without_apostrophe = contraction[:index] + contraction[index + 1 :]
                replacements[without_apostrophe] = contraction
    for value, word in enumerate(_NUMBER_WORDS):
        replacements[word] = str(value)
    replacements["none"] = "0"
    return replacements


_VQA_REPLACEMENTS = _vqa_replacements()


def chartqa(reply: str, answers: Sequence[str]) -> float:
    """Return ChartQA's relaxed accuracy (Masry et al. 2022), as Pix2Struct computes it.

    A number is correct within 5% of a gold answer. Anything else, including a gold answer of 0, is compared as text,
    ignoring case.
    """
    reply = reply.strip()

    def matches(answer: str) -> bool:
        """Return whether the reply is within the tolerance of one gold answer, or equals it as text."""
        reply_number = _chart_number(reply)
        gold_number = _chart_number(answer)
        if reply_number is None or not gold_number:
            return reply.lower() == answer.lower()
        return abs(reply_number - gold_number) / abs(gold_number) <= _CHART_TOLERANCE

    return float(any(matches(answer.strip()) for answer in answers))


def anls(reply: str, answers: Sequence[str]) -> float:
    """Return the best normalized Levenshtein similarity (Biten et al. 2019), as DocVQA's script computes it."""
    return max(_similarity(reply.strip(), answer.strip()) for answer in answers)


def vqa(reply: str, answers: Sequence[str]) -> float:
    """Return the VQA accuracy of a reply (Antol et al. 2015), where `answers` has one answer for each annotator.

    A reply earns a third for each annotator who agrees with it, up to 1. The score is the mean of that over all the
    ways to leave one annotator out.
    """
    reply_words = _vqa_words(reply)
    annotators = len(answers)
    agreeing = sum(_vqa_words(answer) == reply_words for answer in answers) if reply.strip() else 0
    if annotators <= _VOTES_FOR_FULL_SCORE:
        # No reply could earn the full score, so these are accepted answers rather than votes.
        return float(agreeing > 0)

    # The annotator who is left out either agrees with the reply, which costs it a vote, or dissents.
    votes_without_supporter = min(agreeing - 1, _VOTES_FOR_FULL_SCORE)
    votes_without_dissenter = min(agreeing, _VOTES_FOR_FULL_SCORE)
    total_votes = agreeing * votes_without_supporter + (annotators - agreeing) * votes_without_dissenter
    return total_votes / (_VOTES_FOR_FULL_SCORE * annotators)


def _chart_number(text: str) -> float | None:
    """Parse a number, where `50%` is 0.5, and return None if the text is not one."""
    divisor = 100 if text.endswith("%") else 1
    try:
        return float(text.rstrip("%")) / divisor
    except ValueError:
        return None


def _similarity(reply: str, answer: str) -> float:
    """Return 1 minus the normalized edit distance of two texts, or 0 if that is below the threshold of ANLS."""
    length = max(len(reply), len(answer), 1)  # DocVQA's script measures it before it collapses runs of spaces
    reply = " ".join(reply.lower().split())
    answer = " ".join(answer.lower().split())
    # The distance is at least the difference in length, so a rambling reply needs no quadratic comparison.
    if abs(len(reply) - len(answer)) > length * (1 - _MIN_SIMILARITY):
        return 0.0
    similarity = 1 - _edit_distance(reply, answer) / length
    return similarity if similarity >= _MIN_SIMILARITY else 0.0


def _edit_distance(first: str, second: str) -> int:
    """Return the Levenshtein distance of two strings, computing its table one row at a time."""
    previous_row = list(range(len(second) + 1))
    for row_number, first_character in enumerate(first, start=1):
        row = [row_number]
        for second_character, diagonal, above in zip(second, previous_row, previous_row[1:], strict=False):
            substitution = diagonal + (first_character != second_character)
            row.append(min(substitution, above + 1, row[-1] + 1))
        previous_row = row
    return previous_row[-1]


def _vqa_words(text: str) -> list[str]:
    """Split an answer into words, normalised as in VQA's script: in lower case, without punctuation or articles."""
    text = text.replace("\n", " ").replace("\t", " ").strip()

    has_thousands_separator = re.search(r"\d,\d", text)
    punctuation = {}
    for mark in _PUNCTUATION:
        is_deleted = has_thousands_separator or f"{mark} " in text or f" {mark}" in text
        punctuation[mark] = "" if is_deleted else " "
    text = text.translate(str.maketrans(punctuation))
    text = re.sub(r"\.(?!\d)", "", text)  # full stops, but not decimal points

    words = text.lower().split()
    return [_VQA_REPLACEMENTS.get(word, word) for word in words if word not in ("a", "an", "the")]
