"""The published metrics of ChartQA, DocVQA and VQA. Each scores one reply against a row's answers, from 0 to 1."""

import re
from collections.abc import Sequence

_CHART_TOLERANCE = 0.05
_LEAST_SIMILARITY = 0.5
_AGREEING_PEOPLE = 3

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
# A contraction that lacks one apostrophe gets it back.
_VQA_WORDS = (
    {word[:at] + word[at + 1 :]: word for word in _CONTRACTIONS.split() for at in range(len(word)) if word[at] == "'"}
    | {word: str(value) for value, word in enumerate(_NUMBER_WORDS)}
    | {"none": "0"}
)


def chartqa(reply: str, answers: Sequence[str]) -> float:
    """Relaxed accuracy (Masry et al. 2022), as Pix2Struct computes it: a gold answer of 0 is compared as text."""
    reply = reply.strip()

    def matches(answer: str) -> bool:
        given, expected = _chart_number(reply), _chart_number(answer)
        if given is None or not expected:
            return reply.lower() == answer.lower()
        return abs(given - expected) / abs(expected) <= _CHART_TOLERANCE

    return float(any(matches(answer.strip()) for answer in answers))


def anls(reply: str, answers: Sequence[str]) -> float:
    """Normalized Levenshtein similarity (Biten et al. 2019), as the DocVQA challenge's script computes it."""
    return max(_similarity(reply.strip(), answer.strip()) for answer in answers)


def vqa(reply: str, answers: Sequence[str]) -> float:
    """VQA accuracy (Antol et al. 2015): a third for each person who agrees, averaged over leaving each person out."""
    given, people = _vqa_words(reply), len(answers)
    agreeing = sum(_vqa_words(answer) == given for answer in answers) if reply.strip() else 0
    if people <= _AGREEING_PEOPLE:  # no reply could earn the whole score, so these are accepted answers, not votes
        return float(agreeing > 0)
    thirds = agreeing * min(agreeing - 1, _AGREEING_PEOPLE) + (people - agreeing) * min(agreeing, _AGREEING_PEOPLE)
    return thirds / (_AGREEING_PEOPLE * people)


def _chart_number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def _similarity(reply: str, answer: str) -> float:
    length = max(len(reply), len(answer), 1)  # the script measures it before it joins runs of spaces
    first, second = (" ".join(text.lower().split()) for text in (reply, answer))
    if abs(len(first) - len(second)) > length * (1 - _LEAST_SIMILARITY):  # spares a rambling reply the whole table
        return 0.0
    similarity = 1 - _edit_distance(first, second) / length
    return similarity if similarity >= _LEAST_SIMILARITY else 0.0


def _edit_distance(first: str, second: str) -> int:
    above = list(range(len(second) + 1))
    for count, ours in enumerate(first, start=1):
        row = [count]
        for theirs, diagonal, over in zip(second, above, above[1:], strict=False):
            row.append(min(diagonal + (ours != theirs), over + 1, row[-1] + 1))
        above = row
    return above[-1]


def _vqa_words(text: str) -> list[str]:
    text = text.replace("\n", " ").replace("\t", " ").strip()
    has_thousands = re.search(r"\d,\d", text)
    marks = {mark: "" if has_thousands or f"{mark} " in text or f" {mark}" in text else " " for mark in _PUNCTUATION}
    words = re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(marks))).lower().split()
    return [_VQA_WORDS.get(word, word) for word in words if word not in ("a", "an", "the")]
