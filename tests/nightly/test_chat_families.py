"""`opsd chat` gives transformers' greedy reply in every family."""

from tests.support.chat_replies import greedy_reply, printed_reply
from tests.support.files import write_picture


def test_the_reply_is_transformers_own(tmp_path, capsys, family):
    images = [tmp_path / "a.png", tmp_path / "b.png"] if family.modalities else []
    for seed, image in enumerate(images):
        write_picture(image, 60 + 30 * seed, 40, seed)
    assert printed_reply(capsys, family.teacher, "Which?", images) == greedy_reply(family.teacher, "Which?", images)
