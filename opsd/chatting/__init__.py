"""A conversation with a model in a terminal. Start at `terminal.py`."""

from opsd.chatting.conversation import Conversation
from opsd.chatting.decoder import Decoder
from opsd.chatting.terminal import converse, print_reply
