"""Two published models whose tokenizers differ only in the tokens at their end."""

from tests.support.parts import make_models


def test_qwen3_can_teach_qwen2_5(published):
    models = make_models(published("Qwen2.5-1.5B-Instruct"), {"teacher.model": published("Qwen3-1.7B")})
    student_tokens, teacher_tokens = (len(backbone.family.tokenizer) for backbone in models.backbones)
    assert models.vocabulary.width == student_tokens < teacher_tokens
