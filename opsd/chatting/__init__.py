"""A conversation with a model in a terminal, for `opsd chat`.

Start at `terminal.py`, which reads the user's lines and prints the replies. `conversation.py` keeps the history and
streams each reply as text, and `decoder.py` generates its tokens.
"""

from opsd.chatting.conversation import Conversation
from opsd.chatting.decoder import Decoder
from opsd.chatting.terminal import converse, print_reply
