"""The mapping between the student's tokens and a teacher's, which may come from another tokenizer.

Start at `Bridge` in `bridges.py`. A teacher has the student's ids, or the same tokens under other ids, or another
vocabulary. `pairing.py` finds out which, and builds the bridge. `scores.py` carries a local teacher's hidden states to
the loss, together with their bridge.

The rest compare tokens by their bytes:

- `spellings.py` gives every token of both vocabularies its bytes.
- `retokenizing.py` tokenizes a sample as the teacher would, and aligns the two sequences.
- `token_map.py` maps the teacher's tokens to the student's, so that the loss can move probability between them.
- `text_spans.py` finds the tokens that a regular expression matches, for a teacher's `span` setting.

`docs/tokenizers.md` describes the method.
"""

from opsd.alignment.bridges import SAME_IDS, Bridge
from opsd.alignment.pairing import build_bridge, check_tokenizer_pair, shares_ids
from opsd.alignment.scores import LocalScores
from opsd.alignment.spellings import scheme_of
from opsd.alignment.text_spans import NO_TOKENS, DecodedReply
from opsd.alignment.token_map import UNMATCHED, TokenMap
